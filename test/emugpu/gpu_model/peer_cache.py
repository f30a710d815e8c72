"""Keeps each peer's profile, and a sample of its results, under build/gpu-model."""

import functools
import hashlib
import importlib.metadata
import json
from pathlib import Path

import numpy as np

from .batch import Batch
from .cases import Case
from .runs import EMULATOR, Run, sampled

_FOLDER = EMULATOR.parents[1] / "build" / "gpu-model"
_REVISION = 1  # raise it when a peer's step changes


@functools.cache
def _emulator_digest() -> str:
    sources = sorted((EMULATOR / "src").glob("*.?pp"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _path(side: str, case: Case, batch: Batch) -> Path:
    versions = [importlib.metadata.version(name) for name in ("torch", "fbgemm-gpu")]
    digest = hashlib.sha256(repr((_REVISION, case, versions)).encode())
    for array in (*batch.ids, *batch.lengths, *(batch.weights or ())):
        digest.update(array.tobytes())
    return _FOLDER / f"{case.name}-{case.dtype}-{case.parts}-{side}-{digest.hexdigest()[:12]}.npz"


def store(side: str, case: Case, batch: Batch, run: Run) -> None:
    run, path = sampled(run), _path(side, case, batch)
    facts = json.dumps({"emulator": _emulator_digest(), "way": run.way, "passes": run.passes})
    _FOLDER.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".new.npz")
    np.savez_compressed(unfinished, facts=facts, output=run.output, rows=run.rows)
    unfinished.replace(path)


def load(side: str, case: Case, batch: Batch, of_any_emulator: bool) -> Run | None:
    if not (path := _path(side, case, batch)).exists():
        return None
    with np.load(path) as arrays:
        facts = json.loads(str(arrays["facts"]))
        if facts["emulator"] != _emulator_digest() and not of_any_emulator:
            return None
        return Run(facts["way"], facts["passes"], arrays["output"], arrays["rows"], is_sample=True)
