"""How rowgrad.fbgemm takes its options and environment, and meets bad ids and calls."""

import pickle
import re
import warnings

import pytest
import torch

import rowgrad
from fbgemm_tables import BAD_IDS, IDS, batch, build, train
from rowgrad import _kernels
from rowgrad.fbgemm import (
    BoundsCheckMode,
    ComputeDevice,
    EmbeddingLocation,
    OptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
    _options,
)

GATE = "FBGEMM_TBE_ROCM_HIP_BACKWARD_KERNEL"
brief = pytest.mark.brief


def into(starts, size=10, **options):
    return {
        "batch_size_per_feature_per_rank": [[2], [2]],
        "vbe_output": torch.zeros(size, **options),
        "vbe_output_offsets": torch.tensor(starts),
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size_per_feature_per_rank": [[4]]}, "1 lists for 2 features"),
        ({"batch_size_per_feature_per_rank": [[1, 1], [2]]}, "every rank"),
        ({"batch_size_per_feature_per_rank": [[3, -1], [1, 1]]}, "negative size -1"),
        ({"batch_size_per_feature_per_rank": [[2], [3]]}, "5 bags, but there are 5 offsets"),
        ({"feature_requires_grad": torch.ones(3)}, r"feature_requires_grad has the shape \(3,\)"),
        ({"vbe_output": torch.zeros(10)}, "need each other"),
        (into([[0, 5]]), "4 values at 5"),
        (into([[0, 6]], 9), "4 values at 6"),
        (into([[0], [6]]), r"of shape \(1, 2\)"),
        (into([[0, 6]], dtype=torch.half), "vbe_output is torch.float16"),
    ],
)
def test_bad_calls_are_refused(options, message):
    with pytest.raises(rowgrad.ArgumentError, match=message):
        build()(*batch(), torch.ones(6), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"place": (EmbeddingLocation.MANAGED, ComputeDevice.CPU)}, "device for MANAGED"),
        ({"place": (EmbeddingLocation.MTIA, ComputeDevice.MTIA)}, "Location.MTIA"),
        ({"place": (EmbeddingLocation.HOST, ComputeDevice.MTIA)}, "ComputeDevice.MTIA"),
        ({"weights_precision": SparseType.NFP8}, "weights_precision is SparseType.NFP8"),
        ({"output_dtype": SparseType.INT8}, "output_dtype is SparseType.INT8"),
        ({"optimizer": OptimType.NONE}, "optimizer is EmbOptimType.NONE"),
        ({"optimizer": OptimType.ROWWISE_RMSPROP_AR}, "ROWWISE_RMSPROP_AR"),
        ({"weight_decay_mode": WeightDecayMode.COWCLIP}, "WeightDecayMode.COWCLIP"),
        ({"optimizer_state_dtypes": {"momentum1": SparseType.BF16}}, "momentum1.*BF16"),
        ({"global_weight_decay": object()}, "global_weight_decay"),
        ({"uvm_non_rowwise_momentum": True}, "uvm_non_rowwise_momentum"),
        ({"enable_raw_embedding_streaming": True}, "enable_raw_embedding_streaming"),
        ({"pooling_mode": PoolingMode.NONE}, r"one width, but there are \[2, 3\]"),
        ({"pooling_mode": WeightDecayMode.L2}, "pooling_mode is WeightDecayMode.L2"),
        ({"gradient_clipping": True, "max_gradient": 0}, "max_gradient is 0"),
        ({"feature_table_map": [0, -1]}, r"feature_table_map is \[0, -1\]"),
        ({"table_names": ["a"]}, "table_names has 1 entries"),
        ({"shapes": []}, "embedding_specs is empty"),
        ({"shapes": [(-1, 4)]}, "-1"),
    ],
)
def test_what_is_lacking_or_wrong_is_refused_by_name(options, message):
    with pytest.raises(rowgrad.ArgumentError, match=message):
        build(**options)


def test_hints_change_nothing(device):
    hints = {"cache_precision": SparseType.FP16, "enforce_hbm": True, "prefetch_pipeline": True}
    module = build(cache_load_factor=0.5, embedding_table_index_type=torch.int32, **hints)
    module.prefetch(*batch())
    module.reset_cache_states()
    assert torch.equal(train(module, 1).weight, train(build(), 1).weight)


def test_bad_hyper_parameters_change_nothing():
    module = build(optimizer=OptimType.ADAM)
    for changes, message in (({"beta1": 2}, "beta1 is 2"), ({"momentum": 0}, "'momentum'")):
        with pytest.raises(rowgrad.ArgumentError, match=message):
            module.update_hyper_parameters({"lr": 5, **changes})
    assert module.get_learning_rate() == 0.01


def test_an_empty_shard_and_an_empty_batch_work(device):
    module = build([(0, 3), (4, 2)], learning_rate=1)
    ids, offsets = batch()
    module(ids[:0], offsets[:1]).sum().backward()
    module(torch.tensor([1]), torch.tensor([0, 0, 1])).sum().backward()
    assert module.weight.tolist() == [0, 1, 9, 10, 20, 21, 30, 31]


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("mode", ["IGNORE", "WARNING", "V2_IGNORE", "V2_WARNING"])
def test_lenient_modes_leave_bad_ids_out(mode, backend, device):
    module = build(bounds_check_mode=BoundsCheckMode[mode], learning_rate=1)
    call = torch.compile(module, fullgraph=True, backend=backend) if backend else module
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*batch())
        output = call(*batch(BAD_IDS))
        module.flush()
    said = [str(each.message) for each in caught if each.category is RuntimeWarning]
    assert ["left out 2 ids" in text for text in said] == [True] * ("WARNING" in mode)
    assert output.tolist() == [[10, 11, 12, 0, 0], [10, 11, 12, 40, 42]]
    output.sum().backward()
    assert module.table("0")[:, 0].tolist() == [0, 8, 20, 30, 40]
    assert module.table("1")[:, 0].tolist() == [0, 10, 18, 30]
    assert (module.check(), module.check()) == (2, 0)


@pytest.mark.parametrize("mode", ["FATAL", "V2_FATAL", "NONE"])
@brief
def test_strict_modes_name_the_bad_id(mode, device):
    module = build(bounds_check_mode=BoundsCheckMode[mode], table_names=["user", "item"])
    with pytest.raises(IndexError, match=r"id 5.*user"):
        module(*batch(BAD_IDS))
        module.flush()


def test_offsets_are_never_repaired(device):
    module = build(bounds_check_mode=BoundsCheckMode.IGNORE)
    with pytest.raises(rowgrad.ArgumentError, match="offset"):
        module(torch.tensor(IDS), torch.tensor([0, 3, 2, 4, 6]))
        module.flush()


def test_the_environment_overrides_the_bounds_mode(monkeypatch):
    monkeypatch.setenv("FBGEMM_TBE_BOUNDS_CHECK_MODE", "0")
    with pytest.raises(IndexError):
        build()(*batch(BAD_IDS))
    monkeypatch.setenv("FBGEMM_TBE_BOUNDS_CHECK_MODE", "loud")
    with pytest.raises(rowgrad.ArgumentError, match="CHECK_MODE is 'loud'"):
        build()


@brief
@pytest.mark.gpu
def test_a_gpus_count_is_read_seldom_and_never_in_a_capture(monkeypatch):
    monkeypatch.setattr(_kernels, "GPU_LOOKUPS_BETWEEN_WARNINGS", 4)
    with torch.device("cuda"):
        module, inputs = build().requires_grad_(False), batch(BAD_IDS)

    def said_by(call):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            call()
        return [int(n) for each in caught for n in re.findall(r"left out (\d+)", str(each.message))]

    def look_up():
        module(*inputs)

    assert [said_by(look_up) for _ in range(8)] == [[2], [], [], [], [8], [], [], []]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        assert said_by(look_up) == []
    graph.replay()
    assert said_by(module.flush) == [8]


@pytest.mark.parametrize(
    ("theirs", "ours", "expected"),
    [("", "", None), ("1", "", True), ("0", "", False), ("1", "0", None), ("0", "1", None)],
)
def test_fbgemms_gate_counts_unless_ours_is_set(theirs, ours, expected, monkeypatch):
    pickled = pickle.dumps(build())
    monkeypatch.setenv(GATE, theirs)
    monkeypatch.setenv("ROWGRAD_HIP_BACKWARD", ours)
    for module in (build(), pickle.loads(pickled)):
        assert train(module, 1)._layout.hip_backward is expected


def test_fbgemms_gate_only_warns_where_the_kernel_is_missing(monkeypatch):
    def why_not(_backend, hip_backward):
        return "this build lacks the tuned HIP kernel" if hip_backward else ""

    monkeypatch.setenv(GATE, "1")
    monkeypatch.delenv("ROWGRAD_HIP_BACKWARD", raising=False)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(_options, "backend_for", lambda _: "hip")
    monkeypatch.setattr(_options._core, "why_not", why_not)
    with pytest.warns(RuntimeWarning, match=f"{GATE} has no effect: this build lacks"):
        assert _options.hip_backward() is None
