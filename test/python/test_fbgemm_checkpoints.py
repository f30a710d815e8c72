"""rowgrad.fbgemm resumes from its own checkpoints, and from FBGEMM's."""

import copy

import pytest
import torch
from torch.testing import assert_close

import rowgrad
from fbgemm_tables import build, train
from round_trips import through_a_file, through_a_pickle
from rowgrad.fbgemm import (
    OptimType,
    SparseType,
)


def half_adam(**options):
    return build(optimizer=OptimType.ADAM, weights_precision=SparseType.FP16, **options)


@pytest.mark.parametrize("way", ["state_dict", "meta", "deepcopy", "pickle"])
def test_resuming_gives_the_bits_of_an_unbroken_run(way, device):
    first = train(half_adam(learning_rate=0.003), 3)
    torch.manual_seed(1)
    if way == "deepcopy":
        second = copy.deepcopy(first)
    elif way == "pickle":
        second = through_a_pickle(first)
    else:
        second = half_adam(device="meta").to_empty(device=device) if way == "meta" else half_adam()
        second.load_state_dict(through_a_file(first.state_dict()))
    assert_close(train(second, 2).state_dict(), train(first, 2).state_dict(), atol=0, rtol=0)
    assert second.step == 5
    # The seed is part of that.
    assert not torch.equal(train(half_adam(learning_rate=0.003), 5).weight, first.weight)


def test_a_later_format_is_refused():
    saved = build().state_dict()
    saved["format"][0] += 1
    with pytest.raises(rowgrad.ArgumentError, match="format 2"):
        build().load_state_dict(saved)


def as_fbgemm_saves(module, places):
    """The entries of FBGEMM's Adam on a GPU, with each table in the given buffer."""
    saved = {"iter": module.step.reshape(1).clone()}
    states = zip(*module.split_optimizer_states(), strict=True)
    stems = ("weights", "momentum1", "momentum2")
    for stem, tables in zip(stems, (module.split_embedding_weights(), *states), strict=True):
        buffers = {suffix: tables[0].new_empty(0) for suffix in ("dev", "uvm", "host")}
        offsets = []
        for table, place in zip(tables, places, strict=True):
            suffix = "uvm" if place else "dev"
            offsets.append(len(buffers[suffix]))
            buffers[suffix] = torch.cat([buffers[suffix], table.flatten()])
        buffers.update(offsets=torch.tensor(offsets), placements=torch.tensor(places))
        saved.update({f"{stem}_{suffix}": value for suffix, value in buffers.items()})
    return saved


@pytest.mark.parametrize("places", [[0, 0], [1, 0]])
def test_it_loads_what_fbgemm_saves_on_a_gpu(places, device):
    first, second = train(half_adam(), 3), half_adam()
    second.load_state_dict(as_fbgemm_saves(first, places))
    assert_close(train(second, 1).state_dict(), train(first, 1).state_dict(), atol=0, rtol=0)


def test_it_refuses_an_fbgemm_checkpoint_that_may_be_incomplete():
    module = half_adam()
    with pytest.raises(rowgrad.ArgumentError, match="MANAGED_CACHING"):
        module.load_state_dict(as_fbgemm_saves(module, [2, 0]))
    saved = as_fbgemm_saves(module, [0, 0])
    del saved["iter"]
    with pytest.raises(RuntimeError, match=r"Missing.*step"):
        module.load_state_dict(saved)
