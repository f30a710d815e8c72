"""Python's benchmarks get the ids that the C++ ones do."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def workloads(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    return importlib.import_module("kit.workloads")


def test_the_standard_workloads_have_the_ids_of_the_cpp_benchmarks(workloads):
    """Each language reads workloads.ini itself. test/host/kit_test.cpp expects the same sum."""
    total = 0
    for device in ("cpu", "cuda"):
        for workload in workloads.standard_workloads(1 / 256, device):
            ids, offsets = workload._replace(device="cpu").draw(2)[1]
            values = ids.tolist() + offsets.tolist()
            total += sum(place * value for place, value in enumerate(values, 1))
    assert total == 69547320310349


@pytest.mark.parametrize(
    ("shape", "distribution"),
    [((0, 4, 1, 1), "same"), ((9, 4, 2, 1), "same"), ((9, 4, 1, 1), "zipf 0"), ((9, 4, 1, 1), "")],
)
def test_a_workload_that_makes_no_sense_is_refused(workloads, shape, distribution):
    tables = [workloads.TableShape(*shape)]
    with pytest.raises(ValueError, match="no batch can be drawn|valid forms"):
        workloads.Workload("odd", tables, 2, distribution, "sum", "cpu").draw(1)
