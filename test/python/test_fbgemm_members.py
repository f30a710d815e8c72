"""rowgrad.fbgemm's dense module, and the members that callers of the fused one reach for."""

import copy
import inspect
from types import SimpleNamespace

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

import rowgrad
from fbgemm_tables import batch, build, train
from round_trips import through_a_pickle
from rowgrad.fbgemm import DenseTableBatchedEmbeddingBagsCodegen as Dense
from rowgrad.fbgemm import OptimType, PoolingMode, SparseType, WeightDecayMode

SHAPES = [(5, 4), (3, 4)]
ROWWISE = OptimType.EXACT_ROWWISE_ADAGRAD


@pytest.fixture
def peer():
    try:
        return pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    except OSError as error:
        pytest.skip(f"FBGEMM does not load: {error}")


def dense(*arguments, kind=Dense, **options):
    return kind(*arguments, use_cpu=torch.get_default_device().type != "cuda", **options)


def fbgemms(peer, **options):
    place = peer.EmbeddingLocation.HOST, peer.ComputeDevice.CPU
    return peer.SplitTableBatchedEmbeddingBagsCodegen([(*s, *place) for s in SHAPES], **options)


# The dense module


@pytest.mark.parametrize("compiled", [False, True])
def test_the_dense_module_leaves_a_gradient_for_any_optimizer(device, compiled):
    module = dense([(3, 2), (3, 1)])
    module.weights.detach().copy_(torch.arange(9))
    call = torch.compile(module, backend="aot_eager", fullgraph=True) if compiled else module
    output = call(*batch())
    assert output.tolist() == [[6, 8, 6], [2, 3, 16]]
    output.sum().backward()
    assert module.weights.grad.tolist() == [0, 0, 2, 2, 1, 1, 1, 0, 2]
    torch.optim.SGD(module.parameters(), lr=1).step()
    assert module.split_embedding_weights()[1].flatten().tolist() == [5, 7, 6]


@pytest.mark.parametrize("mode", ["SUM", "MEAN", "NONE", "weighted", "masked", "by rank"])
def test_the_dense_module_matches_fbgemms(peer, mode):
    pooling = peer.PoolingMode.__members__.get(mode, peer.PoolingMode.SUM)
    modules = []
    for kind in (Dense, peer.DenseTableBatchedEmbeddingBagsCodegen):
        torch.manual_seed(0)
        modules.append(dense(SHAPES, [0, 0, 1], kind=kind, pooling_mode=pooling))
    if mode in ("NONE", "by rank"):  # which its dense module ignores on the CPU
        weights = modules[1].split_embedding_weights()
        modules[1] = fbgemms(peer, feature_table_map=[0, 0, 1], pooling_mode=pooling)
        for target, source in zip(modules[1].split_embedding_weights(), weights, strict=True):
            target.copy_(source)
        modules[1].set_learning_rate(1)
    options = {
        "masked": {"feature_requires_grad": tensor([1, 0, 1], dtype=torch.int32)},
        "by rank": {"batch_size_per_feature_per_rank": [[1, 2], [1, 0], [1, 1]]},
    }.get(mode, {})
    ids, offsets = tensor([4, 1, 1, 0, 3, 2, 2, 0]), tensor([0, 2, 2, 3, 5, 7, 8])
    results = []
    for module in modules:
        before = torch.cat(module.split_embedding_weights()).flatten()
        weights = torch.linspace(1, 2, 8).requires_grad_()
        output = module(
            ids, offsets, weights if mode in ("weighted", "masked") else None, **options
        )
        output.sin().sum().backward()
        stepped = before - torch.cat(module.split_embedding_weights()).flatten()
        gradient = module.weights.grad if hasattr(module, "weights") else stepped
        results.append([output, gradient, weights.grad])
    assert_close(*results)


def test_the_dense_module_has_fbgemms_arguments_members_and_state_dict(peer):
    Theirs = peer.DenseTableBatchedEmbeddingBagsCodegen

    def described(method):
        return [(p.name, repr(p.default)) for p in inspect.signature(method).parameters.values()]

    assert described(Dense) == described(Theirs)
    assert described(Dense.forward) == described(Theirs.forward)
    half = {"weights_precision": peer.SparseType.FP16}
    ours, theirs = (dense([(5, 4), (3, 8)], [0, 0, 1], kind=k, **half) for k in (Dense, Theirs))
    for name in "embedding_specs weights_physical_offsets weights_precision total_D max_D".split():
        assert getattr(ours, name) == getattr(theirs, name)
    for source, target in ((ours, theirs), (theirs, ours)):
        source.init_embedding_weights_uniform(-1, 1)
        target.load_state_dict(source.state_dict())
        assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)


def test_the_dense_module_is_copied_cast_and_built_on_meta(device):
    module = dense(SHAPES, output_dtype=SparseType.FP16)
    with torch.device("meta"):
        empty = dense(SHAPES, output_dtype=SparseType.FP16)
    empty.load_state_dict(module.state_dict(), assign=True)
    for other in (empty, copy.deepcopy(module), through_a_pickle(module)):
        assert torch.equal(other(*batch()), module(*batch()))
    assert module.bfloat16().weights_precision is SparseType.BF16
    assert module(*batch()).dtype is torch.float16


def test_the_dense_module_names_bad_input(monkeypatch):
    monkeypatch.setenv("FBGEMM_TBE_BOUNDS_CHECK_MODE", "2")  # which is for the fused module
    with pytest.raises(rowgrad.IdError, match="3"):
        dense(SHAPES)(*batch([0, 0, 0, 0, 0, 3]))
    with pytest.raises(rowgrad.ArgumentError, match=r"hash_size_cumsum is \[0, 5, 8\]"):
        dense(SHAPES[::-1]).load_state_dict(dense(SHAPES).state_dict())
    with pytest.raises(rowgrad.ArgumentError, match="use_mtia"):
        Dense(SHAPES, use_mtia=True)
    with pytest.raises(rowgrad.ArgumentError, match="needs one width"):
        dense([(2, 4), (2, 8)], pooling_mode=PoolingMode.NONE)


# iter and optimizer_args


def test_iter_is_the_live_step_count(device):
    module, other = build(optimizer=OptimType.ADAM), build(optimizer=OptimType.ADAM)
    seen = module.iter
    train(module, 2)
    assert_close(seen, tensor([2]))
    other.load_state_dict(module.state_dict())
    module.iter[0] = 7
    other.iter = tensor([7])
    assert torch.equal(train(module, 1).weight, train(other, 1).weight)
    assert module.iter.item() == other.state_dict()["step"].item() == 8


def test_iter_counts_as_fbgemms_does(peer):
    options = {"optimizer": peer.OptimType.EXACT_ROWWISE_ADAGRAD}
    assert_close(train(build(SHAPES, **options), 3).iter, train(fbgemms(peer, **options), 3).iter)


@pytest.mark.parametrize("name", ["EXACT_SGD", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD"])
@pytest.mark.parametrize("is_set", [False, True])
def test_optimizer_args_are_fbgemms(peer, name, is_set):
    options = {"optimizer": peer.OptimType[name]}
    if is_set:
        options.update(eps=0.1, beta1=0.2, beta2=0.3, eta=0.4, momentum=0.5, max_norm=0.6)
        options.update(weight_decay=0.7, weight_decay_mode=peer.WeightDecayMode.L2, ar_alpha=0.8)
        options.update(gradient_clipping=True, max_gradient=0.9, stochastic_rounding=False)
    ours, theirs = build(SHAPES, **options), fbgemms(peer, **options)
    assert ours.optimizer_args._fields == theirs.optimizer_args._fields
    assert ours.optimizer_args == theirs.optimizer_args
    for module in (ours, theirs):
        module.update_hyper_parameters(
            {"eps": 2, "beta2": 0.5, "weight_decay": 1, "lower_bound": 1}
        )
    assert ours.optimizer_args == theirs.optimizer_args
    ours.optimizer_args = theirs.optimizer_args._replace(eps=3.0)
    assert ours.optimizer_args.eps == 3


@pytest.mark.parametrize(
    ("optimizer", "changes"),
    [
        (OptimType.EXACT_SGD, {"gradient_clipping": True, "max_gradient": 0.1, "weight_decay": 1}),
        (ROWWISE, {"eps": 1.0, "weight_decay": 0.5, "weight_decay_mode": WeightDecayMode.DECOUPLE}),
        (OptimType.ADAM, {"beta1": 0.5, "beta2": 0.25}),
        (OptimType.LARS_SGD, {"eta": 0.5, "momentum": 0.25}),
    ],
)
def test_assigned_optimizer_args_train_as_if_they_had_been_given(device, optimizer, changes):
    module, given = build(optimizer=optimizer), build(optimizer=optimizer, **changes)
    module.optimizer_args = module.optimizer_args._replace(**changes)
    assert {name: getattr(module.optimizer_args, name) for name in changes} == changes
    assert torch.equal(train(module, 2).weight, train(given, 2).weight)
    assert not torch.equal(module.weight, train(build(optimizer=optimizer), 2).weight)


def test_optimizer_args_follow_the_optimizer_and_refuse_bad_values():
    module = build(optimizer=OptimType.ADAM)
    module.optimizer.param_groups[0]["betas"] = 0.5, 0.75  # as a scheduler does
    before = module.optimizer_args
    assert (before.beta1, before.beta2) == (0.5, 0.75)
    for bad in ({"beta1": 2.0}, {"weight_decay_mode": 3}, {"use_rowwise_bias_correction": True}):
        with pytest.raises(rowgrad.ArgumentError, match=next(iter(bad))):
            module.optimizer_args = before._replace(eps=1.0, **bad)
    assert module.optimizer_args == before


def test_sgd_has_no_decay_whatever_is_set():
    module = build(weight_decay=0.5, momentum=0.5)
    module.update_hyper_parameters({"weight_decay": 0.25})
    assert torch.equal(train(module, 2).weight, train(build(), 2).weight)


# Bias correction by row

CORRECTED = {"extra_optimizer_config": SimpleNamespace(use_rowwise_bias_correction=True)}


def test_a_rows_first_corrected_step_is_the_rate_however_late(device):
    module = build(optimizer=OptimType.ADAM, learning_rate=0.5, **CORRECTED)
    module.set_optimizer_step(10_000)
    for ids in ([1, 0], [1, 0], [3, 0]):
        module(tensor(ids), tensor([0, 1, 2])).sum().backward()
    assert_close(module.split_embedding_weights()[0][:, 0], tensor([0, 9, 20, 29.5, 40]))
    assert module.optimizer_args.use_rowwise_bias_correction
    assert module.get_optimizer_state()[0]["row_counter"].tolist() == [0, 2, 0, 1, 0]
    resumed = build(optimizer=OptimType.ADAM, **CORRECTED)
    resumed.load_state_dict(module.state_dict())
    assert torch.equal(train(resumed, 1).weight, train(module, 1).weight)
    module.reset_embedding_weight_momentum(tensor([1]), tensor([0, 1]), tensor([0]), tensor([0]))
    assert module.split_optimizer_states()[0][2].tolist() == [0, 0, 1, 1, 0]


def test_the_row_counter_is_loaded_from_fbgemms_checkpoint(peer):
    # It builds no Adam on the CPU, but lays every state out as it does Adagrad's two kinds.
    sources = {"momentum1": "ADAGRAD", "momentum2": "ADAGRAD", "row_counter": "ROWWISE_ADAGRAD"}
    saved, expected = {"iter": tensor([3])}, []
    for stem, name in sources.items():
        theirs = fbgemms(peer, optimizer=peer.OptimType[f"EXACT_{name}"])
        expected.append([state.random_(1, 100) for (state,) in theirs.split_optimizer_states()])
        saved |= {k.replace("momentum1", stem): v for k, v in theirs.state_dict().items()}
    ours = build(SHAPES, optimizer=OptimType.ADAM, **CORRECTED)
    ours.load_state_dict(saved)
    assert_close(ours.split_optimizer_states(), [*zip(*expected, strict=True)], atol=0, rtol=0)
    with pytest.raises(RuntimeError, match=r"Unexpected.*row_counter"):
        build(SHAPES, optimizer=OptimType.ADAM).load_state_dict(saved)


def test_only_adam_corrects_by_row():
    with pytest.raises(rowgrad.ArgumentError, match="use_rowwise_bias_correction is for ADAM"):
        build(optimizer=OptimType.LAMB, **CORRECTED)


# Resetting rows


def tensors_of(module):
    states = module.split_optimizer_states() or [[], []]
    return [[w, *s] for w, s in zip(module.split_embedding_weights(), states, strict=True)]


@pytest.mark.parametrize("optimizer", [ROWWISE, OptimType.ADAM, OptimType.EXACT_SGD])
def test_reset_clears_the_rows_of_a_features_table_and_their_state(device, optimizer):
    module = build(optimizer=optimizer, feature_table_map=[0, 0, 1])
    module(tensor([0, 1, 2, 3, 4, 0, 1, 2, 3]), tensor([0, 2, 5, 9])).sum().backward()
    expected = copy.deepcopy(tensors_of(module))
    for table, rows in ((0, [4]), (1, [3, 1])):
        for each in expected[table]:
            each[rows] = 0
    buffers = tensor([3, 1, 0, 4]), tensor([0, 2, 3, 4])  # the middle one is for no table here
    module.reset_embedding_weight_momentum(*buffers, tensor([1, 2]).int(), tensor([2, 0]).int())
    assert_close(tensors_of(module), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("rows", "offsets", "tables", "buffers", "message"),
    [
        ([1, 4], [0, 1, 2], [0, 1], [0, 1], "pruned_indices has 4, but there are 4 rows"),
        ([1, -1], [0, 1, 2], [0, 1], [0, 1], "pruned_indices has -1"),
        ([1, 1], [0, 1, 3], [0, 1], [0, 1], "from 1 to 3, but there are 2"),
        ([1, 1], [0, 1, 2], [0, -1], [0, 1], "logical_table_ids has -1"),
        ([1, 1], [0, 1, 2], [0, 1], [0, 2], "buffer_ids has 2"),
        ([1, 1], [0, 1, 2], [0, 1], [0], "2 logical_table_ids, but 1 buffer_ids"),
        ([1.5], [0, 1], [0], [0], "pruned_indices is torch.float32"),
    ],
)
def test_a_bad_reset_changes_nothing(rows, offsets, tables, buffers, message):
    module = build()
    with pytest.raises(rowgrad.Error, match=message):
        module.reset_embedding_weight_momentum(*map(tensor, (rows, offsets, tables, buffers)))
    assert torch.equal(module.weight, build().weight)


# Streaming and scripting


def test_hash_zch_arguments_have_no_effect():
    module, raw = build(), torch.arange(6)[:, None]
    output = module(*batch(), hash_zch_identities=raw, hash_zch_runtime_meta=raw)
    output.sin().sum().backward()
    assert torch.equal(module.weight, train(build(), 1).weight)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("make", [build, lambda: dense(SHAPES)], ids=["fused", "dense"])
def test_scripting_says_how_to_get_a_scriptable_module(make):
    for model in (make(), torch.nn.Sequential(make())):
        with pytest.raises(rowgrad.ArgumentError, match=r"rowgrad\.nn\.to_torch\(model\)"):
            torch.jit.script(model)
