"""rowgrad.fbgemm trains by its formulas. None of this needs FBGEMM."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fbgemm_tables import DEVICE, batch, build, train
from rowgrad.fbgemm import (
    OptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
)

brief = pytest.mark.brief


def test_it_runs_where_fbgemm_cannot_be_imported():
    program = """
import sys
sys.modules["fbgemm_gpu"] = None
import torch
from rowgrad.fbgemm import *
tables = SplitTableBatchedEmbeddingBagsCodegen(
    [(2, 1, EmbeddingLocation.HOST, ComputeDevice.CPU)], learning_rate=0.5
)
tables(torch.tensor([1]), torch.tensor([0, 1])).sum().backward()
print(tables.weights_host.tolist())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "[0.0, -0.5]\n", result.stderr


@pytest.mark.parametrize(
    "name", ["ADAM", "PARTIAL_ROWWISE_ADAM", "LAMB", "PARTIAL_ROWWISE_LAMB", "LARS_SGD"]
)
def test_optimizers_that_fbgemm_lacks_on_the_cpu(name, device):
    rate, eps, beta1, beta2, decay, momentum, eta = 0.1, 0.01, 0.8, 0.7, 0.02, 0.6, 0.3
    module = build([(5, 3)], optimizer=OptimType[name], beta2=beta2, momentum=momentum, eta=eta)
    module.update_hyper_parameters({"lr": rate, "eps": eps, "beta1": beta1, "weight_decay": decay})
    module.set_optimizer_step(4)
    w, m, v = module.split_embedding_weights()[0][2].double(), 0, 0
    for step in (5, 6):
        with torch.no_grad():
            module(torch.tensor([2]), torch.tensor([0, 1]))  # this is not a step
        g = torch.randn(3)
        module(torch.tensor([2]), torch.tensor([0, 1])).backward(g[None])
        g = g.double()
        if name == "LARS_SGD":
            ratio = rate * eta * w.norm() / (g.norm() + decay * w.norm())
            m = momentum * m + ratio * (g + decay * w)
            w = w - m
            continue
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * (g.square().mean() if "PARTIAL" in name else g.square())
        u = m / (1 - beta1**step) / ((v / (1 - beta2**step)).sqrt() + eps) + decay * w
        w = w - rate * u * (w.norm() / u.norm() if "LAMB" in name else 1)
    expected = {"momentum_buffer": m} if name == "LARS_SGD" else {"exp_avg": m, "exp_avg_sq": v}
    (state,) = module.get_optimizer_state()
    assert list(state) == list(expected)
    found = [module.split_embedding_weights()[0][2], *(each[2] for each in state.values())]
    assert_close(found, [each.float() for each in (w, *expected.values())])


def test_ftrl_reads_each_of_its_settings(device):
    settings = {"ftrl_l1_reg": 0.5, "ftrl_l2_reg": 4, "ftrl_beta": 1}
    module = build([(1, 1)], optimizer=OptimType.FTRL, learning_rate=0.5, **settings)
    module.init_embedding_weights_uniform(0, 0)
    module(torch.tensor([0]), torch.tensor([0, 1])).backward(torch.tensor([[2.0]]))
    assert module.weight.item() == pytest.approx(-(2 - 0.5) / ((1 + 2) / 0.5 + 4))


def test_max_norm_and_decay_apply_to_an_unshared_table(device):
    options = {"weight_decay": 0.5, "weight_decay_mode": WeightDecayMode.DECOUPLE, "max_norm": 10}
    module = build([(5, 2)], optimizer=OptimType.EXACT_ROWWISE_ADAGRAD, learning_rate=1, **options)
    module(torch.tensor([1, 4]), torch.tensor([0, 2])).sum().backward()
    long = torch.tensor([19, 19.5])
    assert_close(module.table("0")[1], torch.tensor([4, 4.5]))
    assert_close(module.table("0")[4], long * 10 / long.norm())


def test_a_weighted_mean_has_its_true_gradients(device):
    module = build([(5, 2)], pooling_mode=PoolingMode.MEAN, learning_rate=1)
    weights = torch.tensor([2, 0.5], requires_grad=True)
    module(torch.tensor([1, 2]), torch.tensor([0, 2]), weights).sum().backward()
    assert weights.grad.tolist() == [10.5, 20.5]
    assert module.table("0")[1:3].tolist() == [[9, 10], [19.75, 20.75]]


def test_one_backward_pass_is_one_step_whatever_calls_it_covers(device):
    module = build([(5, 1)], optimizer=OptimType.EXACT_ADAGRAD, learning_rate=1, eps=0)
    ids, offsets = torch.tensor([1]), torch.tensor([0, 1])
    by_rank = module(ids, offsets, batch_size_per_feature_per_rank=[[0, 1]])
    (3 * module(ids, offsets).sum() + by_rank.sum()).backward()
    assert (module.table("0")[1], module.split_optimizer_states()[0][0][1]) == (9, 16)
    assert module.step == 1


@brief
def test_variable_batches_go_by_rank_and_may_be_empty(device):
    module, sizes = build(learning_rate=1), [[1, 0, 2], [0, 1, 0]]
    weights = torch.ones(6, requires_grad=True)
    output = module(*batch(), weights, torch.tensor([0, 1]), sizes)
    assert output.tolist() == [30, 32, 34, 40, 42, 10, 11, 12, 0, 1, 2]
    output.backward(torch.arange(11.0))
    assert weights.grad.tolist() == [0, 0, 0, 0, 3 * 20 + 4 * 21, 3 * 20 + 4 * 21]
    assert module.table("0")[:3].tolist() == [[-8, -8, -8], [5, 4, 3], [20, 20, 20]]
    assert module.table("1")[2].tolist() == [14, 13]


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_modules_fill_one_output_in_turn(backend, device):
    sizes, gradient = [[1, 1], [1, 1]], torch.randn(20)
    starts = torch.tensor([[0, 3], [10, 13]])
    shared, apart = ([build(), build(learning_rate=1)] for _ in range(2))

    def fill():
        output = torch.empty(20)
        for module, places in zip(shared, (starts, starts + 5), strict=True):
            output = module(
                *batch(), None, None, sizes, vbe_output=output, vbe_output_offsets=places
            )
        return output

    output = (torch.compile(fill, fullgraph=True, backend=backend) if backend else fill)()
    parts = [module(*batch(), None, None, sizes).view(2, 5) for module in apart]
    expected = torch.cat(parts, dim=1).flatten()
    assert torch.equal(output, expected)
    torch.autograd.backward([output, expected], [gradient, gradient])
    assert_close([m.weight for m in shared], [m.weight for m in apart], atol=0, rtol=0)


def test_a_shard_rounds_as_the_whole_table_does(device):
    def stepped(shapes, names, shards):
        options = {"table_names": names, "embedding_shard_info": shards}
        module = build(shapes, weights_precision=SparseType.FP16, learning_rate=2**-12, **options)
        module.init_embedding_weights_uniform(1, 1)
        rows = shapes[0][0]
        ids = torch.arange(rows).repeat(len(shapes))
        module(ids, torch.arange(len(shapes) + 1) * rows).sum().backward()
        return module.table("item")

    whole = stepped([(8, 16), (8, 16)], ["user", "item"], None)
    assert len(whole.unique()) == 2
    assert torch.equal(stepped([(5, 12)], ["item"], [(8, 16, 3, 4)]), whole[3:, 4:])


def test_casting_keeps_the_state_in_float32_and_the_views_live(device):
    module = train(build(optimizer=OptimType.EXACT_ADAGRAD), 1).to(torch.bfloat16)
    assert module.weights_precision is SparseType.BF16
    flat = module.weights_host if device == "cpu" else module.weights_dev
    state = module.get_optimizer_state()[1]["sum"]
    before = flat.clone(), state.clone()
    module.set_learning_rate(2)
    train(module, 1)
    assert state.dtype is torch.float32
    assert not torch.equal(flat, before[0]) and not torch.equal(state, before[1])


def test_the_meta_device_gives_shapes():
    with torch.device("meta"):
        module = build(place=DEVICE)
    assert (module.weights_dev.shape, module.weights_host.shape) == ((23,), (0,))
    output = module(*(each.to("meta") for each in batch()))
    assert output.is_meta and output.shape == (2, 5)
    module.flush()


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_compiled_training_matches_eager_at_any_batch_size(backend, request, device):
    if backend == "inductor":
        request.getfixturevalue("needs_vendor_libraries")
    counter, results = CompileCounterWithBackend(backend), []
    for compiled in (False, True):
        torch.manual_seed(0)
        module = build(optimizer=OptimType.ADAM)

        def loss(ids, offsets, weights, sizes, module=module):
            plain = module(ids, offsets, weights, torch.tensor([1, 0]))
            varied = module(ids, offsets, weights, torch.tensor([0, 1]), sizes)
            return plain.sin().sum() + varied.cumsum(0).mean()

        if compiled:
            loss = torch.compile(loss, fullgraph=True, dynamic=True, backend=counter)
        gradients = []
        for sizes in ([[2, 3], [4, 5]], [[7, 2], [3, 6]], [[2, 2], [2, 4]]):
            offsets = 2 * torch.arange(sum(map(sum, sizes)) + 1)
            weights = torch.rand(offsets[-1], requires_grad=True)
            loss(torch.randint(4, weights.shape), offsets, weights, sizes).backward()
            gradients.append(weights.grad)
        results.append([module.weight, module.step, *gradients])
    assert_close(*results, atol=1e-3, rtol=1e-4)
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_activation_checkpointing_steps_once(backend, device):
    module, inputs = build(), batch()

    def loss():
        return checkpoint(lambda: module(*inputs).sin(), use_reentrant=False).sum()

    (torch.compile(loss, fullgraph=True, backend=backend) if backend else loss)().backward()
    assert torch.equal(module.weight, train(build(), 1).weight)
