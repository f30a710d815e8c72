"""Runs one side of a case under the emulator."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .batch import Floats
from .cases import Case
from .launches import Passes, read_passes, total

EMULATOR = Path(__file__).resolve().parents[1]


class Run(NamedTuple):
    way: str
    passes: Passes
    output: Floats
    rows: Floats  # those that the batch names, after the step
    is_sample: bool = False  # of `output` and `rows`


def _run(case: Case, way: str) -> Run | None:
    with tempfile.TemporaryDirectory() as folder:
        profile, results = Path(folder, "profile"), Path(folder, "results.npz")
        parts = str(case.parts)
        emulator = [str(EMULATOR / "emugpu"), "--profile", str(profile), "--marked"]
        step = ["-m", f"{__package__}.step", case.name, parts, case.dtype, way, str(results)]
        if subprocess.call([*emulator, "--slice", parts, sys.executable, "-B", *step]) != 0:
            return None
        with np.load(results) as arrays:
            passes = read_passes(profile.read_text().splitlines())
            return Run(way, passes, arrays["output"], arrays["rows"])


def fastest(case: Case, ways: list[str]) -> Run | None:
    """The fastest run, or None if any way failed, since that one might have been the fastest."""
    runs = [run for way in ways if (run := _run(case, way))]
    if len(runs) < len(ways):
        return None
    return min(runs, key=lambda run: sum(total(each, "model_us") for each in run.passes.values()))


def sampled(run: Run) -> Run:
    """Keeps values at places that depend only on how many there are."""

    def sample(values: Floats) -> Floats:
        return values[np.random.default_rng(1).integers(len(values), size=1 << 17)]

    if run.is_sample:
        return run
    return run._replace(output=sample(run.output), rows=sample(run.rows), is_sample=True)
