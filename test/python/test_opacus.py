"""Opacus trains the drop-ins as it trains torch's modules, and no table-batched module."""

import copy
import subprocess
import sys

import opacus
import pytest
import torch
from opacus.validators import ModuleValidator
from torch import tensor
from torch.utils._python_dispatch import TorchDispatchMode

import ranks
import rowgrad

pytestmark = pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")

ROWS, WIDTH, SAMPLES = 50, 4, 6


class Model(torch.nn.Module):
    def __init__(self, has_bags=True):
        super().__init__()
        self.words = torch.nn.Embedding(ROWS, WIDTH)
        self.bags = torch.nn.EmbeddingBag(ROWS, WIDTH) if has_bags else None
        self.head = torch.nn.Linear(WIDTH, 2)

    def forward(self, ids):
        hidden = self.words(ids).sum(1)
        if self.bags is not None:
            hidden = hidden + self.bags(ids.flatten(), torch.arange(len(ids)) * ids.size(1))
        return self.head(hidden)


def made_private(model, optimizer, mode):
    """Returns a function that takes a step."""
    data = torch.utils.data.DataLoader(range(SAMPLES), batch_size=SAMPLES)
    model, optimizer, *more = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=optimizer,
        data_loader=data,
        noise_multiplier=0.5,
        max_grad_norm=0.1,
        poisson_sampling=False,
        grad_sample_mode=mode,
        noise_generator=torch.Generator().manual_seed(0),
    )
    loss = more[0] if mode == "ghost" else torch.nn.CrossEntropyLoss()

    def step(ids):
        optimizer.zero_grad()
        loss(model(ids), ids[:, 0] % 2).backward()
        optimizer.step()

    return step


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
@pytest.mark.parametrize("mode", ["hooks", "ghost", "ew"])
def test_private_training_is_torchs(mode, name):
    theirs = Model(has_bags=mode != "ew")
    ours = rowgrad.nn.convert(copy.deepcopy(theirs))
    assert ModuleValidator.is_valid(ours)
    batches, untrained = torch.randint(10, (3, SAMPLES, 3)), ours.words.weight[10:].clone()
    for model, package in ((theirs, torch.optim), (ours, rowgrad.optim)):
        settings = {"eps": 1e-6} if name == "Adagrad" else {}
        optimizer = getattr(package, name)(model.parameters(), lr=0.1, **settings)
        step = made_private(model, optimizer, mode)
        for ids in batches:
            step(ids)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    # Or the rows that have moved would give the batch's ids away.
    assert (ours.words.weight[10:] != untrained).all()


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
        result = operator(*arguments, **(keywords or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel() * result.itemsize)
        return result


def test_ghost_clipping_makes_no_gradient_for_each_sample():
    model = rowgrad.nn.convert(Model(has_bags=False))
    step = made_private(model, torch.optim.SGD(model.parameters()), "ghost")
    with LargestTensor() as largest:
        step(torch.randint(ROWS, (SAMPLES, 3)))
    assert largest.size == model.words.weight.nbytes


@pytest.mark.parametrize("package", [torch.nn, rowgrad.nn])
def test_the_functorch_mode_refuses_bags(package):
    with pytest.raises(NotImplementedError, match="EmbeddingBag"):
        opacus.GradSampleModule(package.EmbeddingBag(3, 2), force_functorch=True)


def test_a_users_sampler_for_torchs_class_serves_ours(monkeypatch):
    words = rowgrad.nn.Embedding(3, 2)
    wrapped = opacus.GradSampleModule(words)
    sevens = torch.full((1, 3, 2), 7.0)
    samplers = opacus.GradSampleModule.GRAD_SAMPLERS
    monkeypatch.setitem(samplers, torch.nn.Embedding, lambda layer, *_: {layer.weight: sevens})
    wrapped(tensor([1])).sum().backward()
    assert torch.equal(words.weight.grad_sample, sevens)


def test_opacus_may_be_imported_last():
    program = """
import sys, torch, rowgrad
bags = rowgrad.nn.EmbeddingBag(3, 1, mode="sum")
assert [*bags.parameters()] and "opacus" not in sys.modules
import opacus
wrapped = opacus.GradSampleModule(bags, loss_reduction="sum")
wrapped(torch.tensor([0, 1, 2]), torch.tensor([0, 2])).sum().backward()
assert bags.weight.grad_sample[..., 0].tolist() == [[1, 1, 0], [0, 0, 1]]
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def norms_over_shards_of_rows():
    from opacus.grad_sample import GradSampleModuleFastGradientClippingTP
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
    from torch.distributed.tensor.placement_types import Replicate

    words = rowgrad.nn.Embedding(8, 4)
    style = RowwiseParallel(input_layouts=Replicate())
    model = parallelize_module(
        torch.nn.Sequential(words), init_device_mesh("cpu", (2,)), {"0": style}
    )
    wrapped = GradSampleModuleFastGradientClippingTP(model, loss_reduction="sum")
    wrapped(tensor([[1, 1], [2, 7]])).sum().backward()
    return wrapped.get_norm_sample().tolist()


def test_tensor_parallelism_counts_a_norm_once():
    for norms in ranks.run(2, norms_over_shards_of_rows):
        assert norms == pytest.approx([4, 8**0.5])


def batched(**options):
    return rowgrad.nn.TableBatchedEmbedding({"item": (ROWS, WIDTH)}, **options)


@pytest.mark.parametrize("mode", ["hooks", "functorch", "ghost", "ew", "no_op"])
@pytest.mark.parametrize("options", [{}, {"optimizer": rowgrad.optim.SGD}])
def test_a_trainable_table_batched_module_is_refused(mode, options):
    model = Model()
    model.tables = batched(**options)
    (error,) = ModuleValidator.validate(model)
    assert "item" in str(error)
    with pytest.raises(rowgrad.ArgumentError, match="item.*Opacus cannot train it"):
        opacus.grad_sample.wrap_model(model, mode)


def test_fbgemms_dense_module_is_not_trained_in_silence():
    """Opacus calls a layer that it does not know again, with only its first input."""
    tables = rowgrad.fbgemm.DenseTableBatchedEmbeddingBagsCodegen([(5, 4)], use_cpu=True)
    with pytest.raises(TypeError, match="missing .* 'offsets'"):
        opacus.GradSampleModule(tables)(tensor([1, 2]), tensor([0, 1, 2])).sum().backward()


def test_a_frozen_table_batched_module_may_stand_in_a_private_model():
    class WithTables(Model):
        def forward(self, ids):
            found = self.tables(ids[:, 0], torch.arange(len(ids) + 1))
            return self.head(found + self.words(ids).sum(1))

    model = WithTables(has_bags=False)
    model.tables = batched().requires_grad_(False)
    before = copy.deepcopy(model)
    step = made_private(model, rowgrad.optim.SGD(model.parameters(), lr=0.1), "hooks")
    step(torch.randint(ROWS, (SAMPLES, 3)))
    assert torch.equal(model.tables.weight, before.tables.weight)
    assert not torch.equal(model.words.weight, before.words.weight)
