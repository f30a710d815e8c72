"""rowgrad.nn.convert."""

import copy

import pytest
import torch
from torch.nn.utils import parametrize
from torch.testing import assert_close

from round_trips import through_a_pickle
from rowgrad import nn

IDS = torch.tensor([[3, 1, 1], [2, 0, 4]])


class Ones(torch.nn.Embedding):
    def reset_parameters(self):
        torch.nn.init.ones_(self.weight)


class Doubled(torch.nn.Embedding):
    def forward(self, input):
        return 2 * super().forward(input)


def test_it_keeps_parameters_hooks_ties_flags_and_shared_modules():
    words, head, calls = torch.nn.Embedding(5, 4), torch.nn.Linear(4, 5), []
    head.weight = words.weight
    model = torch.nn.ModuleDict({"words": words, "again": words, "head": head})
    model["bags"] = torch.nn.Sequential(torch.nn.EmbeddingBag(5, 4).eval())
    original, parameters = copy.deepcopy(model), list(model.parameters())
    hook = words.register_forward_hook(lambda module, *_: calls.append(module))

    assert nn.convert(model) is model
    assert type(model.words) is nn.Embedding and type(model.bags[0]) is nn.EmbeddingBag
    assert model.again is model.words and model.words.training and not model.bags[0].training
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert repr(model) == repr(original)
    for each in (model, original):
        each.head(each.words(IDS) + each.bags(IDS)[:, None]).square().sum().backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (model, original)))
    hook.remove()
    model.words(IDS)
    assert calls == [model.words]


def test_errors_name_the_modules_path():
    inner = torch.nn.ModuleDict({"old": torch.nn.EmbeddingBag(5, 4), "new": nn.EmbeddingBag(5, 4)})
    nn.convert(torch.nn.ModuleDict({"user": inner}))
    for name, module in inner.items():
        with pytest.raises(IndexError, match=f"id 5 .*'user.{name}'"):
            module(IDS + 1)
        with pytest.raises(ValueError, match=f"'user.{name}'"):
            module(IDS[0])


def test_a_bare_module_and_a_second_call():
    module = nn.convert(nn.convert(torch.nn.Embedding(5, 4)))
    assert type(module) is nn.Embedding
    with pytest.raises(IndexError, match=r"Embedding\(5, 4\)"):
        module(IDS + 1)


def test_a_forward_of_its_own_is_left_alone():
    patched = torch.nn.Embedding(5, 4)
    patched.forward = lambda ids: ids
    model = nn.convert(torch.nn.Sequential(patched, Doubled(5, 4)))
    assert [type(module) for module in model] == [torch.nn.Embedding, Doubled]


def test_any_other_subclass_keeps_its_methods_and_can_be_copied():
    module = nn.convert(Ones(5, 4))
    for each in (module, copy.deepcopy(module), through_a_pickle(module)):
        assert isinstance(each, Ones) and isinstance(each, nn.Embedding)
        each.reset_parameters()
        output = each(IDS[0])
        assert output.eq(1).all() and "_Lookup" in output.grad_fn.name()


def test_a_parametrization_stays_and_can_be_removed():
    module = torch.nn.Embedding(5, 4)
    parametrize.register_parametrization(module, "weight", torch.nn.Tanh())
    original = copy.deepcopy(module)
    assert isinstance(nn.convert(module), nn.Embedding) and not isinstance(original, nn.Embedding)
    for each in (module, original):
        each(IDS).sum().backward()
    assert_close(*(next(each.parameters()).grad for each in (module, original)))
    assert type(parametrize.remove_parametrizations(module, "weight")) is nn.Embedding
