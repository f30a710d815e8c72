"""The comparison with the peers runs, and notices a contender that is wrong."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest

needs_fbgemm = pytest.mark.skipif(
    not importlib.util.find_spec("fbgemm_gpu"), reason="fbgemm-gpu-cpu is not installed"
)


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")

    contenders = importlib.import_module("compare.contenders")

    def run(*arguments):
        contenders.why_no_fbgemm.cache_clear()
        small = ["--scale=0.002", "--rounds=1", f"--output={tmp_path}"]
        monkeypatch.setattr(sys, "argv", ["compare", *small, *arguments])
        importlib.import_module("compare.__main__").main()
        return json.loads((tmp_path / "results.json").read_text())

    return run


@needs_fbgemm
def test_each_measure_has_a_ratio_for_each_workload(run):
    ratios = run("--no-chart", "--workloads", "mixed", "hot_row", "tokens")["ratios"]
    assert [list(each) for each in ratios.values()] == [["mixed", "hot_row", "tokens"]] * 5


@needs_fbgemm
def test_the_dlrm_example_is_timed_with_each_library(run):
    assert list(run("--workloads", "dlrm_step")["dlrm_step"]) == ["fused", "fbgemm"]


def test_torch_is_peer_enough(run, monkeypatch, capsys):
    for missing in ("fbgemm_gpu", "matplotlib"):
        monkeypatch.setitem(sys.modules, missing, None)
    record = run("--workloads", "mixed", "dlrm_step")
    assert list(record["ratios"]) == ["Backward, SGD, torch", "Forward, the faster peer"]
    assert list(record["dlrm_step"]) == ["fused"]
    printed = capsys.readouterr().out
    assert "FBGEMM is left out" in printed and "There is no chart" in printed


def test_a_contender_that_skips_its_step_is_not_timed_and_stops_nothing(run, monkeypatch, tmp_path):
    module = importlib.import_module("compare.contenders")
    real = module._torch

    def wrong_on_kaggle(workload, tables):
        right = real(workload, tables)
        return right._replace(step=lambda: None) if workload.name == "kaggle" else right

    monkeypatch.setattr(module, "_torch", wrong_on_kaggle)
    with pytest.raises(SystemExit, match="kaggle, sgd_fp32: the step of torch"):
        run("--no-chart", "--workloads", "kaggle", "tokens", "--cases", "sgd_fp32")
    record = json.loads((tmp_path / "results.json").read_text())
    assert {result["workload"] for result in record["results"]} == {"tokens"}
