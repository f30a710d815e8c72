"""The parts of `./run gpu-model` that need no emulator."""

import importlib
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "emugpu")
    return lambda name: importlib.import_module(f"gpu_model.{name}")


def launch(name, instructions=0, dram=0):
    return {"name": name, "instructions": instructions, "dram_read": dram, "dram_written": 0}


def ours(kernel, *figures):
    return launch(f"void rowgrad::entry<rowgrad::{kernel}>(rowgrad::UpdateArguments)", *figures)


PLAN = [
    launch("fill of 8 bytes"),
    ours("MakeSortKeys", 70),
    launch("cub::Sort", 9),
    ours("ListRows"),
]


def test_variants_have_names_of_their_own_and_equal_parts_of_the_chip(load):
    variants = load("cases").variants()
    assert not variants.keys() & load("cases").standard_cases().keys()
    assert all(132 % case.parts == 0 for case in variants.values())


def test_keys_are_distinct_and_use_all_64_bits(load):
    keys = importlib.import_module("kit.draw").hashed(np.arange(10_000))
    assert len(np.unique(keys)) == len(keys)
    assert keys.min() < -(2**62) < 2**62 < keys.max()


@pytest.mark.parametrize("name", ["uniform", "mixed", "hot_row"])
def test_on_the_whole_chip_the_ids_are_the_benchmarks(load, name):
    case = load("cases").standard_cases()[name]
    workload = case.workload._replace(batch_size=24, device="cpu")
    batch = load("batch").make_batch(case._replace(workload=workload, parts=1))
    (expected,) = workload.draw(1)
    assert np.array_equal(np.concatenate(batch.ids), expected.ids)
    assert np.array_equal(load("batch").offsets_of(batch.lengths), expected.offsets)


def test_on_a_part_of_the_chip_a_row_is_met_about_as_often(load):
    case = load("cases").variants()["sgd_uniform"]
    table = case.workload.tables[0]._replace(rows=100_000)
    case = case._replace(workload=case.workload._replace(tables=[table]))
    whole, twelfth = (load("batch").make_batch(case._replace(parts=n)).ids[0] for n in (1, 12))
    assert len(twelfth) == pytest.approx(len(whole) / 12, rel=0.001)
    assert len(np.unique(twelfth)) == pytest.approx(len(np.unique(whole)) / 12, rel=0.01)


def test_rows_that_share_a_sector_count_it_once(load):
    assert load("counts").sector_bytes(np.array([0, 7, 8]), 4) == 64
    assert load("counts").sector_bytes(np.array([0, 1, 3]), 80) == 160 + 96


def test_counts(load):
    case = load("cases").variants()["sgd"]
    case = case._replace(workload=case.workload._replace(tables=case.workload.tables[:1]))
    batch = load("batch").Batch([np.array([3] * 65 + [5] * 5)], [np.array([70, 0])], None)
    least = (2 * 2 + 1) * 512
    after = [ours("SumRuns", 650, least), ours("Rows<Update<float> >", 100, least)]
    passes = {"forward": [ours("PoolBags", 1400)], "backward": PLAN + after}
    counts = load("counts").counts_of(case, batch, passes)
    assert counts == {"update": 50, "long row": 10, "forward": 20, "plan": 32, "DRAM": 2}


def test_an_early_plan_is_told_from_the_forward(load):
    forward = [ours("PoolBags")]
    for launches in (PLAN + forward, forward + PLAN):
        passes = load("launches").with_early_plan_apart({"forward": launches, "backward": []})
        assert passes == {"forward": forward, "early plan": PLAN, "backward": []}


def test_a_loss_is_over_a_tenth_to_the_best_peer(load):
    times = {"rowgrad": (109, 120), "fbgemm": (100, 200), "torch": (300, 100)}
    cost = load("launches").Cost
    costs = {
        side: {"forward": cost(0, 0, forward), "backward": cost(0, 0, backward)}
        for side, (forward, backward) in times.items()
    }
    assert load("figures").losses(costs) == ["backward takes 1.20 times torch's"]
