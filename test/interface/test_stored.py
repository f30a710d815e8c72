"""Each checkpoint in stored/ opens whole, and resumes with the bits of its own release."""

import copy
import importlib.util

import pytest

import stored
import stored_dtensor
import stored_modules

RUNS = stored_modules.RUNS | stored_dtensor.RUNS
HAS_TORCHREC = importlib.util.find_spec("torchrec") is not None
if HAS_TORCHREC:
    import stored_torchrec

    RUNS |= stored_torchrec.RUNS

CASES = [(name, size) for name, run in RUNS.items() for size in (run.saved_on, *run.also_opens_on)]


def assert_kept(found, expected, is_resharded):
    kept = {k: v for k, v in expected.items() if not (is_resharded and "/by_shard/" in k)}
    assert {path: found.get(path) for path in kept} == kept


@pytest.mark.parametrize("name, world_size", CASES)
def test_it_opens_whole_and_resumes_to_the_recorded_bits(name, world_size):
    run = copy.copy(RUNS[name])
    found, expected = stored.replay(name, run, world_size)
    is_resharded = world_size != run.saved_on
    assert_kept(found["opened"], expected["opened"], is_resharded)
    if not is_resharded or world_size in run.also_resumes_on:
        assert_kept(found["resumed"], expected["resumed"], is_resharded)


@pytest.mark.skipif(not HAS_TORCHREC, reason="some runs need TorchRec")
def test_every_run_is_stored_and_every_stored_run_is_tested():
    names = {path.stem for path in stored.STORED.glob("*.zip")}
    assert not RUNS.keys() - names, "run `./run interface`, and commit what it writes"
    assert not names - RUNS.keys(), "restore the descriptions of these runs"
