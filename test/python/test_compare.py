"""The comparison with the peers runs, and notices a contender that is wrong."""

import importlib
import json
import sys
from pathlib import Path

import pytest

pytest.importorskip("fbgemm_gpu", reason="fbgemm-gpu-cpu is not installed")


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")

    def run(*arguments):
        small = ["--scale=0.002", "--rounds=1", "--no-chart", f"--output={tmp_path}"]
        monkeypatch.setattr(sys, "argv", ["compare", *small, *arguments])
        importlib.import_module("compare.__main__").main()
        return json.loads((tmp_path / "results.json").read_text())

    return run


def test_each_measure_has_a_ratio_for_each_workload(run):
    ratios = run("--workloads", "mixed", "hot_row", "tokens")["ratios"]
    assert [list(each) for each in ratios.values()] == [["mixed", "hot_row", "tokens"]] * 5


def test_the_dlrm_example_is_timed_with_each_library(run):
    assert list(run("--workloads", "dlrm_step")["dlrm_step"]) == ["fused", "fbgemm"]


def test_a_contender_that_skips_its_step_is_not_timed(run, monkeypatch):
    module = importlib.import_module("compare.contenders")
    real = module._torch
    monkeypatch.setattr(module, "_torch", lambda w: real(w)._replace(step=lambda: None))
    with pytest.raises(ArithmeticError, match="kaggle: the step of torch"):
        run("--workloads", "kaggle", "--cases", "sgd_fp32")
