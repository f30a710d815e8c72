"""Checkpoints of format 1 open whole, and resume with the bits of the release that wrote them."""

import copy

import pytest
import torch

import checkpoint

FILE = checkpoint.load()


def opened(run):
    """With other settings wherever the checkpoint holds them."""
    route, name, precision, settings = run["recipe"]
    others = {"fused": {**settings, "lr": 9.0, "seed": 99}, "fbgemm": {"lr": 9.0}}
    torch.manual_seed(99)
    parts = checkpoint.build(route, name, precision, others.get(route, {}))
    for part, state in zip(parts, copy.deepcopy(run["saved"]), strict=True):
        part.load_state_dict(state)
    return parts


@pytest.mark.parametrize("key", FILE["runs"])
def test_it_opens_whole(key):
    run = FILE["runs"][key]
    now = checkpoint.flattened(checkpoint.states_of(opened(run)))
    for path, saved in checkpoint.flattened(run["saved"]).items():
        if isinstance(saved, torch.Tensor):
            assert now[path].dtype == saved.dtype and torch.equal(now[path], saved), path
        else:
            assert now[path] == saved, path


@pytest.mark.parametrize("key", FILE["runs"])
def test_it_resumes_to_the_recorded_bits(key):
    run = FILE["runs"][key]
    parts = opened(run)
    assert checkpoint.bits_of(parts, run["saved"]) != run["bits"]
    checkpoint.train(parts, FILE["inputs"], (2, 3))
    assert checkpoint.bits_of(parts, run["saved"]) == run["bits"]


def test_it_has_every_optimizer():
    missing = checkpoint.recipes().keys() - FILE["runs"].keys()
    assert not missing, "run `./run interface` to add these, and commit what it writes"
