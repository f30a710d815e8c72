"""The call by name with TorchRec's tensors, copies, the compiler, export and DDP."""

import copy
import itertools
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import tensor
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils import _pytree

import ranks
import rowgrad
from named_features import (
    FORMS,
    IDS,
    MIXED,
    POOLED,
    TWO,
    counting_module,
    flat,
    in_form,
    make_module,
)
from round_trips import through_a_pickle
from rowgrad import optim
from rowgrad.nn import Bags, NamedOutputs


def keyed_jagged(kind, inputs, is_weighted=False):
    keys = list(inputs)
    values = torch.cat([inputs[key].ids for key in keys])
    lengths = torch.cat([inputs[key].lengths for key in keys])
    weights = torch.cat([inputs[key].weights for key in keys]) if is_weighted else None
    if kind == "torchrec":
        real = pytest.importorskip("torchrec").KeyedJaggedTensor
        return real(keys, values, weights, lengths)
    parts = {"keys": keys, "values": values, "lengths": lengths, "weights_or_none": weights}
    return SimpleNamespace(**{name: lambda part=part: part for name, part in parts.items()})


def random_bags(names, samples, is_weighted=False):
    found = {}
    for name in names:
        lengths = torch.randint(1, 4, (samples,))
        ids = torch.randint(9, (int(lengths.sum()),))
        found[name] = Bags(ids, torch.rand(len(ids)) if is_weighted else None, lengths)
    return found


@pytest.mark.parametrize("kind", ["torchrec", "look-alike"])
@pytest.mark.parametrize("features", [POOLED, MIXED])
def test_a_keyed_jagged_tensor_works_in_any_order(device, kind, features):
    module = make_module(features)
    for names, is_weighted, samples in itertools.product(
        [[*features], sorted(features)], [False, True], [0, 3]
    ):
        inputs = random_bags(names, samples, is_weighted)
        found, wanted = module(keyed_jagged(kind, inputs, is_weighted)), module(inputs)
        assert list(found) == list(wanted)
        assert all(torch.equal(flat(found[name]), flat(wanted[name])) for name in features)


def test_torchrecs_other_forms():
    keyed = pytest.importorskip("torchrec").KeyedJaggedTensor
    module, ids = counting_module({"a": "t", "b": "t"}), tensor([1, 2, 3, 4])
    whole = keyed(["a", "b"], ids, offsets=tensor([0, 2, 2, 3, 4]))
    for inputs in (whole, whole.to_dict()):
        assert module(inputs).pooled[:, ::2].tolist() == [[30, 30], [0, 40]]
    uneven = {"lengths": tensor([2, 1, 0, 1]), "stride_per_key_per_rank": [[1], [3]]}
    with pytest.raises(ValueError, match="'b': it has 3 samples"):
        module(keyed(["a", "b"], ids, **uneven))
    inverse = (["a", "b"], tensor([[0, 0, 0], [0, 1, 2]]))
    with pytest.raises(ValueError, match="inverse_indices"):
        module(keyed(["a", "b"], ids, **uneven, inverse_indices=inverse))


@pytest.mark.parametrize(
    ("keys", "lengths", "words"),
    [
        ("a", [2, 1], "'b' is missing"),
        ("abc", [1, 1, 1], "'c' is unknown"),
        ("aba", [1, 1, 1], "repeats a key"),
        ("ab", [1, 1, 1], "3 lengths for its 2 keys"),
        ("ab", [1, 1], "add up to 2, but it has 3 ids"),
        ("ba", [1, 1], "3 values, but"),
    ],
)
def test_a_bad_keyed_jagged_tensor_is_refused(keys, lengths, words):
    keyed = SimpleNamespace(
        keys=lambda: [*keys], values=lambda: IDS, lengths=lambda: tensor(lengths)
    )
    with pytest.raises(rowgrad.ArgumentError, match=words):
        counting_module({"a": "t", "b": "t"})(keyed)


def test_copies_keep_the_names_and_older_pickles_use_the_tables(device):
    module, inputs = make_module(optimizer=optim.SGD), {name: tensor([1, 3]) for name in MIXED}
    wanted = module(inputs)
    for other in (copy.deepcopy(module), through_a_pickle(module)):
        assert_close(other(inputs), wanted)
    older = make_module(["item", ("user", "mean")])
    assert not [name for name in vars(older) if "names" in name]
    outputs = through_a_pickle(older)(dict.fromkeys(["user", "item"], inputs["user"]))
    assert list(outputs) == ["item", "user"]


def test_the_outputs_are_a_pytree():
    with torch.no_grad():
        outputs = make_module()(dict.fromkeys(MIXED, TWO))
    for other in (_pytree.tree_map(torch.clone, outputs), through_a_pickle(outputs)):
        assert type(other) is NamedOutputs and torch.equal(other.pooled, outputs.pooled)
        assert_close(other, outputs)
    for path, leaf in _pytree.tree_leaves_with_path(outputs):
        assert _pytree.key_get(outputs, path) is leaf


def test_shapes_are_known_on_the_meta_device():
    with torch.device("meta"):
        inputs = {"user": tensor([1]), "history": tensor([[1, 2]])}
        outputs = make_module()(inputs | {"liked": Bags(tensor([1, 2]), lengths=tensor([2]))})
    assert outputs.pooled.shape == (1, 10) and outputs["history"].shape == (1, 2, 6)


EVERY_FORM = {
    **dict.fromkeys([*FORMS, "either"], ("item", "mean")),
    "padded": ("item", "none"),
    "ragged": ("user", "none"),
    "counted": ("user", "none"),
}


def in_every_form(samples):
    inputs = {
        "1-D": torch.randint(9, (samples,)),
        "padded": torch.randint(9, (samples, samples + 9)),
    }
    inputs["2-D"] = Bags(torch.randint(9, (samples, 2)), torch.rand(samples, 2))
    forms = {form: form for form in FORMS[2:]} | {
        "either": "open",
        "ragged": "jagged",
        "counted": "lengths",
    }
    for extra, (name, form) in enumerate(forms.items()):
        lengths = torch.arange(samples) + extra + 7  # no two sizes are equal by chance
        inputs[name] = in_form(form, torch.randint(9, (int(lengths.sum()),)), lengths, None, 0)
    return inputs | {"either": inputs["either"]._replace(include_last_offset=None)}


@pytest.mark.parametrize(("backend", "route"), [("aot_eager", "deferred"), ("inductor", "fused")])
def test_every_form_compiles_once_for_any_size(request, device, backend, route):
    features = EVERY_FORM
    if backend == "inductor":  # which is slow, and sees the same operators in the other forms
        request.getfixturevalue("needs_vendor_libraries")
        features = {name: EVERY_FORM[name] for name in ("2-D", "open", "padded", "counted")}
    counter, results = CompileCounterWithBackend(backend), []
    for is_compiled in (False, True):
        module = make_module(features, **({"optimizer": optim.Adam} if route == "fused" else {}))
        optimizer, call = optim.Adam(module.parameters()), module
        if is_compiled:
            call = torch.compile(module, fullgraph=True, dynamic=True, backend=counter)
        for samples in (5, 3, 8):
            inputs = in_every_form(samples)
            outputs = call({name: inputs[name] for name in features})
            assert type(outputs) is NamedOutputs
            sum(flat(each).sin().sum() for each in (outputs.pooled, *outputs.values())).backward()
            optimizer.step()
        results.append(module.weight)
    assert_close(*results)
    assert counter.frame_count == 1


def test_a_compiled_call_names_a_misfit():
    module = counting_module({"a": "t", "b": "t"})
    call = torch.compile(lambda each: module(each)["a"], fullgraph=True, backend="aot_eager")
    with pytest.raises(rowgrad.ArgumentError, match="'b': its lengths add up to 4"):
        call({"a": TWO, "b": Bags(IDS, lengths=TWO)})


@pytest.mark.parametrize("features", [POOLED, MIXED])
def test_a_keyed_jagged_tensor_compiles(features):
    module = make_module(features)

    def total(inputs):
        return sum(flat(each).sin().sum() for each in module(inputs).values())

    compiled = torch.compile(total, fullgraph=True, dynamic=True, backend="aot_eager")
    for samples in (3, 5):
        inputs = random_bags(features, samples)
        assert_close(compiled(keyed_jagged("torchrec", inputs)), total(inputs))


def test_an_exported_program_runs_in_a_process_that_imports_rowgrad(tmp_path):
    module = counting_module({"a": "t", "b": ("t", "none")})
    example = {"a": Bags(IDS, lengths=tensor([2, 1])), "b": IDS.view(1, 3)}
    free = torch.export.Dim.DYNAMIC
    shapes = {"a": Bags({0: free}, lengths={0: free}), "b": {1: free}}
    program = torch.export.export(module, (example,), dynamic_shapes=(shapes,))
    torch.export.save(program, tmp_path / "tables.pt2")
    script = (
        "import torch, rowgrad; from torch import tensor;"
        "tables = torch.export.load('tables.pt2').module();"
        "bags = rowgrad.nn.Bags(tensor([1, 2, 3, 4]), lengths=tensor([1, 0, 3]));"
        "out = tables({'a': bags, 'b': tensor([[4, 1]])});"
        "print(out.pooled[:, 0].tolist(), out['b'][0, :, 0].tolist())"
    )
    served = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert served.stdout.strip() == "[10.0, 0.0, 90.0] [40.0, 10.0]", served.stderr[-3000:]


def train_a_replica(kind):
    module = counting_module({"a": "t", "b": ("t", "none")})
    replica = DistributedDataParallel(module, find_unused_parameters=True)
    optimizer, rank = kind(module.parameters(), lr=1), torch.distributed.get_rank()
    for _ in range(2):
        outputs = replica({"a": tensor([rank]), "b": tensor([[2, 3][: rank + 1]])})
        (outputs.pooled.sum() + outputs["b"].sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return module.table("t")[:, 0].tolist()


@pytest.mark.parametrize("kind", [torch.optim.SGD, optim.SGD])
def test_ddp_sees_through_the_outputs(kind):
    assert ranks.run(2, train_a_replica, kind) == [[-1, 9, 18, 29, 40]] * 2
