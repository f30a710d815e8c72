"""The comparison with the peers runs, and notices a contender that is wrong."""

import importlib.util
import json
import shutil
import sys
from pathlib import Path

import pytest

import rowgrad

needs_fbgemm = pytest.mark.skipif(
    not importlib.util.find_spec("fbgemm_gpu"), reason="fbgemm-gpu-cpu is not installed"
)


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    monkeypatch.syspath_prepend(Path(__file__).parents[2])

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
    ratios = run("--no-chart", "--workloads", "mixed", "hot_row", "tokens")["standard"]["ratios"]
    assert [list(each) for each in ratios.values()] == [["mixed", "hot_row", "tokens"]] * 5


@needs_fbgemm
def test_the_dlrm_example_is_timed_with_each_library(run):
    assert list(run("--workloads", "dlrm_step")["dlrm_step"]) == ["fused", "fbgemm"]


def test_a_dlrm_step_that_disagrees_keeps_the_other_results(run, monkeypatch, capsys):
    def disagree(*_):
        raise AssertionError("other losses")

    monkeypatch.setattr(importlib.import_module("compare.__main__"), "time_steps", disagree)
    with pytest.raises(SystemExit, match="dlrm_step: other losses"):
        run("--no-chart", "--workloads", "tokens", "dlrm_step", "--cases", "sgd_fp32")
    assert "Geometric mean" in capsys.readouterr().out


def test_torch_is_peer_enough(run, monkeypatch, capsys):
    for missing in ("fbgemm_gpu", "matplotlib"):
        monkeypatch.setitem(sys.modules, missing, None)
    record = run("--workloads", "mixed", "dlrm_step")
    assert list(record["standard"]["ratios"]) == [
        "Backward, SGD, torch",
        "Forward, the faster peer",
    ]
    assert list(record["dlrm_step"]) == ["fused"]
    printed = capsys.readouterr().out
    assert "FBGEMM is left out" in printed and "There is no chart" in printed


def test_a_contender_that_skips_its_step_is_not_timed_and_stops_nothing(run, monkeypatch, tmp_path):
    module = importlib.import_module("compare.contenders")
    real = module._torch

    def wrong_on_kaggle(workload, *more):
        right = real(workload, *more)
        return right._replace(step=lambda: None) if workload.name == "kaggle" else right

    monkeypatch.setattr(module, "_torch", wrong_on_kaggle)
    with pytest.raises(SystemExit, match="kaggle, sgd_fp32: the step of torch"):
        run("--no-chart", "--workloads", "kaggle", "tokens", "--cases", "sgd_fp32")
    record = json.loads((tmp_path / "results.json").read_text())
    assert {result["workload"] for result in record["standard"]["results"]} == {"tokens"}


@needs_fbgemm
def test_each_variant_has_a_peer_that_agrees(run):
    ratios = run("--parts", "variants", "--scale=0.02")["variants"]["ratios"]
    with_fbgemm = ["weighted_mean", "ragged", "width_12", "width_100", "width_512"]
    every = ["bf16", "adam", *with_fbgemm]
    assert [list(each) for each in ratios.values()] == [with_fbgemm, every, every]


def test_drop_in_modules_and_dense_parameters_are_timed_beside_torch(run, monkeypatch, capsys):
    monkeypatch.setattr(importlib.import_module("compare.duel"), "TURN_SECONDS", 1e-9)
    record = run("--parts", "drop_in", "dense")
    drop_in, dense = (record[part]["ratios"] for part in ("drop_in", "dense"))
    assert len(drop_in) == 5 and list(dense) == ["SGD", "Adam"]
    for cases in drop_in.values():
        assert {"token 1", "bags 1", "small_tables 32", "transe 32"} <= set(cases)
    assert f"{record['hardware']}; rowgrad cpu_" in capsys.readouterr().out


def test_replicas_are_timed_beside_sparse_gradients(run):
    ratios = run("--workloads", "ddp_tokens")["replicas"]["ratios"]
    assert list(ratios) == ["Whole step"] and list(ratios["Whole step"]) == ["ddp_tokens"]


@pytest.mark.parametrize("workload", ["transe", "mlp"])
def test_an_optimizer_of_ours_that_skips_its_step_is_not_timed(run, monkeypatch, workload):
    monkeypatch.setattr(rowgrad.optim.SGD, "step", lambda _: None)
    with pytest.raises(SystemExit, match=f"{workload}: the step of torch"):
        run("--workloads", workload)


def test_another_commit_is_timed_if_it_gives_the_same_bits(run, tmp_path):
    copy = shutil.copytree(Path(rowgrad.__file__).parent, tmp_path / "other" / "rowgrad")
    with (copy / "optim.py").open("a") as source:
        source.write("SGD = lambda params, lr, SGD=SGD, **more: SGD(params, 2 * lr, **more)\n")
    cases = ["--cases", "sgd_fp32", "rowwise_fp32"]
    with pytest.raises(SystemExit, match="mixed, sgd_fp32: .* other bits$"):
        run(f"--against={copy.parent}", "--workloads", "mixed", *cases)
    ratios = json.loads((tmp_path / "results.json").read_text())["standard"]["ratios"]
    assert list(ratios) == ["Backward, rowwise_fp32", "Forward, rowwise_fp32"]


@needs_fbgemm
def test_keyed_tables_evict_beside_managed_collisions_and_hit_as_often(run):
    pytest.importorskip("torchrec")
    record = run("--workloads", "evicting_zipf", "warm_zipf", "--scale=0.005")["keyed"]
    assert [len(each) for each in record["ratios"].values()] == [1] * 5
    rates = {each["contender"]: each["hit_rate"] for each in record["results"]}
    assert rates["keyed"] == 1 > rates["LRU keyed"]
    assert rates["LRU managed/1"] == pytest.approx(rates["LRU keyed"], abs=0.02)
