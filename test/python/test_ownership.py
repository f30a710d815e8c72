"""State belongs to one module, and goes where the module goes."""

import copy
import gc
import subprocess
import sys
import weakref

import pytest
import torch
from torch.testing import assert_close

import rowgrad
from line_counts import lines_run
from round_trips import through_a_file
from rowgrad import fbgemm, optim
from rowgrad.nn import Table, TableBatchedEmbedding

OWN = {"optimizer": optim.Adagrad}
routes = pytest.mark.parametrize("own", [{}, OWN], ids=["deferred", "fused"])


def start(own, tables=None):
    module = TableBatchedEmbedding(tables or {"a": (4, 2)}, **own)
    return module, module.optimizer or optim.Adagrad(module.parameters())


def step(module, optimizer, size=1):
    count = len(module._layout.features)
    (size * module(torch.ones(count, dtype=torch.long), torch.arange(count + 1))).sum().backward()
    optimizer.step()


def sum_of(module):
    return module.optimizer_state("a")["sum"][1, 0].item()


@routes
def test_loading_leaves_an_earlier_state_dict_alone_and_views_live(device, own):
    module, optimizer = start(own)
    step(module, optimizer)
    early = copy.deepcopy(optimizer.state_dict())
    step(module, optimizer, 10)
    late, view = optimizer.state_dict(), module.optimizer_state("a")["sum"]
    optimizer.load_state_dict(early)
    assert view[1, 0] == 1
    optimizer.load_state_dict(late)
    optimizer.load_state_dict(optimizer.state_dict())
    assert sum_of(module) == 101


def test_two_optimizers_never_share_what_one_has_loaded(device):
    (first, one), (second, other) = start({}), start({})
    step(first, one)
    other.load_state_dict(one.state_dict())
    step(second, other)
    assert (sum_of(first), sum_of(second)) == (1, 2)


@routes
@pytest.mark.parametrize("carry", [lambda each: each, through_a_file])
def test_state_is_never_loaded_onto_another_table(own, carry):
    first = start(own, {"a": Table(4, 8), "b": Table(4, 8, frozen=True), "c": Table(4, 8)})
    second = start(own, {"a": Table(4, 8, frozen=True), "b": Table(4, 8), "c": Table(4, 8)})
    step(*first)
    for source, target in list(zip(first, second, strict=True))[0 if own else 1 :]:
        with pytest.raises(rowgrad.ArgumentError, match="which of them are frozen"):
            target.load_state_dict(carry(source.state_dict()))
    assert not any(each.any() for each in second[0].optimizer_state("b").values())


@pytest.mark.parametrize("cast", [torch.float32, torch.float16])
def test_type_casts_neither_state_nor_step(cast):
    module, optimizer = start(OWN)
    step(module, optimizer)
    step(module.type(cast), optimizer)
    assert (sum_of(module), module.step.dtype, module.weight.dtype) == (2, torch.int64, cast)


@routes
@pytest.mark.parametrize("setting", ["swap", "overwrite"])
def test_torchs_other_ways_to_convert_parameters(own, setting):
    enable = getattr(torch.__future__, f"set_{setting}_module_params_on_conversion")
    module, optimizer = start(own)
    step(module, optimizer)
    enable(True)
    try:
        module.to("cpu").half().load_state_dict(through_a_file(module.state_dict()))
    finally:
        enable(False)
    optimizer = module.optimizer or optim.Adagrad(module.parameters())
    step(module, optimizer)
    assert sum_of(module) == (2 if own else 1)


@routes
def test_a_new_weight_may_be_assigned(device, own):
    module, _ = start(own)
    module.weight = torch.nn.Parameter(torch.nn.Parameter(module.weight).detach() * 0)
    step(module, optimizer := module.optimizer or optim.Adagrad(module.parameters()))
    assert sum_of(module) == 1 and module.table("a")[1, 0] == -optimizer.defaults["lr"]


@routes
def test_a_weight_is_saved_as_a_plain_parameter(own):
    module, _optimizer = start(own)
    for weight in (module.weight, start({})[0].weight):
        assert type(through_a_file(weight)) is torch.nn.Parameter


def test_equal_modules_count_their_own_skipped_ids(device):
    first, second = (TableBatchedEmbedding({"a": (4, 2)}, bad_ids="skip") for _ in range(2))
    for call in (first, torch.compile(first, backend="aot_eager", fullgraph=True)):
        call(torch.tensor([9, 1]), torch.tensor([0, 2]))
        assert (second.check(), first.check()) == (0, 1)


@routes
def test_a_module_is_freed_without_the_collector(own):
    gc.disable()
    try:
        module, optimizer = start(own)
        step(module, optimizer)
        module(torch.tensor([1]), torch.tensor([0, 1])).sum().backward()
        weight = weakref.ref(module.weight)
        del module, optimizer
        assert weight() is None
    finally:
        gc.enable()


def test_a_model_in_a_cycle_is_freed():
    model = torch.nn.ModuleList([TableBatchedEmbedding({"a": (4, 2)})])
    model.optimizer = optim.SGD(model.parameters())
    model[0].register_forward_hook(lambda *_, model=model: None)
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None


@routes
@pytest.mark.parametrize("dtype", ["auto", torch.bfloat16])
def test_transformers_opens_a_model_that_holds_tables(own, dtype, tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.tables = TableBatchedEmbedding({"a": (4, 2)}, **own)
            self.post_init()

    first = Model(transformers.PretrainedConfig())
    optimizer = first.tables.optimizer or optim.Adagrad(first.parameters())
    optimizer.param_groups[0].update(lr=0.1 if own else 0.01, seed=2**40 + 1)
    step(first.tables, optimizer, 1.001)
    first.save_pretrained(tmp_path)
    second = Model.from_pretrained(tmp_path, dtype=dtype)
    if dtype != "auto":
        first.to(dtype)
    assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)
    for model in (first, second):
        step(model.tables, model.tables.optimizer or optim.Adagrad(model.parameters()))
    assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_exported_programs_run_in_a_new_process(tmp_path):
    spec = (4, 2, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)
    deferred, _optimizer = start({})
    modules = [deferred, start(OWN)[0], fbgemm.SplitTableBatchedEmbeddingBagsCodegen([spec])]
    example, right = (torch.tensor([0, 1]), torch.tensor([0, 2])), []
    for index, (module, strict) in enumerate((m, s) for m in modules for s in (False, True)):
        module.weight.detach().copy_(index + torch.arange(8))
        torch.export.save(
            torch.export.export(module, example, strict=strict), tmp_path / f"{index}.pt2"
        )
        right.append([[2.0 * index + 10, 2.0 * index + 12]])
    program = f"""
import rowgrad, torch
models = [torch.export.load(f"{{index}}.pt2").module() for index in range({len(right)})]
print([model(torch.tensor([2, 3]), torch.tensor([0, 2])).tolist() for model in models])
"""
    served = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert served.stdout.strip() == str(right), served.stderr


def use_tables(count):
    module, optimizer = start(OWN, {str(index): (2, 1) for index in range(count)})
    for index in range(count):
        module.table(str(index)), module.optimizer_state(str(index))
    module.load_state_dict(module.state_dict())


def use_modules(count):
    modules = [TableBatchedEmbedding({"a": (2, 1)}) for _ in range(count)]
    optimizer = optim.Adam([{"params": [*each.parameters()]} for each in modules])
    sum(each(torch.tensor([1]), torch.tensor([0, 1])).sum() for each in modules).backward()
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("use", [use_tables, use_modules])
def test_the_python_that_runs_grows_in_proportion(use):
    use(2)
    assert lines_run(lambda: use(400)) < 4.2 * lines_run(lambda: use(100))
