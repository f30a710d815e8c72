"""Draws ids with the C++ benchmarks' own code, so that both languages time the same batches.

That code is three small files which need nothing of the library. They are compiled into build/kit
on first use, and again when they change, with $CXX or else c++.
"""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

_KIT = Path(__file__).resolve().parent
_SOURCES = [_KIT / name for name in ("batch.cpp", "draw.cpp", "random.cpp")]
_HEADERS = [_KIT / name for name in ("batch.hpp", "random.hpp")]
# A fused multiply-add could move a draw of Zipf's law to the next rank.
_FLAGS = ["-std=c++17", "-O2", "-ffp-contract=off", "-shared", "-fPIC"]
_DISTRIBUTIONS = ("uniform", "zipf", "same")  # in the order of the enum in batch.hpp


class TableShape(NamedTuple):
    rows: int
    width: int
    shortest_bag: int
    longest_bag: int


@functools.cache
def _library() -> ctypes.CDLL:
    text = b"".join(each.read_bytes() for each in (*_SOURCES, *_HEADERS, Path(__file__)))
    path = _KIT.parent / "build" / "kit" / f"draw-{hashlib.sha256(text).hexdigest()[:16]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # Several processes may get here at once, so the file appears only when it is whole.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            built = Path(folder, path.name)
            compiler = shlex.split(os.environ.get("CXX") or "c++")
            subprocess.run(
                [*compiler, *_FLAGS, "-I", _KIT.parent, *_SOURCES, "-o", built],
                env=os.environ | {"LD_PRELOAD": ""},
                check=True,
            )
            built.replace(path)
    library = ctypes.CDLL(str(path))
    array, whole = np.ctypeslib.ndpointer(np.int64, flags="C_CONTIGUOUS"), ctypes.c_int64
    for name, types in {
        "rowgrad_draw_ranks": [array, whole, whole, whole, ctypes.c_double, whole, array, array],
        "rowgrad_ranks_to_ids": [whole, whole, whole, array, whole],
        "rowgrad_hash_ids": [array, whole],
    }.items():
        function = getattr(library, name)
        function.argtypes, function.restype = types, None
    return library


def _parse(distribution: str) -> tuple[int, float]:
    match distribution.split():
        case ["uniform" | "same" as name]:
            return _DISTRIBUTIONS.index(name), 0
        case ["zipf", exponent] if float(exponent) > 0:
            return _DISTRIBUTIONS.index("zipf"), float(exponent)
    raise ValueError(f"ids is {distribution!r}; valid forms: uniform, same, zipf EXPONENT")


def draw_ranks(
    tables: Sequence[TableShape], samples: int, distribution: str, number: int = 0
) -> tuple[Integers, Integers]:
    """The ranks and offsets of a benchmark's batch of this number. Rank 0 is the most popular."""
    for table in tables:
        if not (0 < table.rows < 2**31 and 0 <= table.shortest_bag <= table.longest_bag):
            raise ValueError(f"no batch can be drawn for {table}")
    ranks = np.empty(samples * sum(table.longest_bag for table in tables), np.int64)
    offsets = np.empty(samples * len(tables) + 1, np.int64)
    shapes = np.array(tables, np.int64)
    _library().rowgrad_draw_ranks(
        shapes, len(tables), samples, *_parse(distribution), number, ranks, offsets
    )
    return ranks[: offsets[-1]], offsets


def ids_of(ranks: Integers, distribution: str, table: int, rows: int) -> Integers:
    """The rows that have these ranks, in the table of this index."""
    ids = ranks.astype(np.int64)
    _library().rowgrad_ranks_to_ids(_parse(distribution)[0], table, rows, ids, ids.size)
    return ids


def hashed(ids: Integers) -> Integers:
    """The keys that stand for these ids in a keyed table. They are distinct and look random."""
    keys = ids.astype(np.int64)
    _library().rowgrad_hash_ids(keys, keys.size)
    return keys
