"""Embedding and EmbeddingBag with a DTensor weight, on real processes, against one process."""

import inspect
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import tensor
from torch._higher_order_ops import scan, while_loop
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import manual
import ranks
from meshes import COLUMNS, ROWS, WHOLE, mesh_of, sharded, spread, watch, whole
from rowgrad import ArgumentError, IdError, nn

SAMPLES = Shard(0)
needs_grad_placements = pytest.mark.skipif(
    "grad_placements" not in inspect.signature(DTensor.from_local).parameters,
    reason="this torch's from_local cannot leave a gradient partial",
)
needs_from_local_in_while_loop = pytest.mark.skipif(
    torch.__version__ < "2.14", reason="this torch's while_loop raises on DTensor.from_local"
)
# The weight's placements, the inputs', then those expected of a bag's output and of the gradient.
SHARDINGS = {
    "rows": ([ROWS], [WHOLE], [Partial()], [ROWS]),
    "columns": ([COLUMNS], [WHOLE], [COLUMNS], [COLUMNS]),
    "rows, a batch each": ([ROWS], [SAMPLES], [Partial()], [ROWS]),
    "columns, a batch each": ([COLUMNS], [SAMPLES], [COLUMNS], [COLUMNS]),
    "data": ([WHOLE], [SAMPLES], [SAMPLES], [Partial()]),
    "data x rows": ([WHOLE, ROWS], [SAMPLES, WHOLE], [SAMPLES, Partial()], [Partial(), ROWS]),
    "data x columns": (
        [WHOLE, COLUMNS],
        [SAMPLES, SAMPLES],
        [SAMPLES, COLUMNS],
        [Partial(), COLUMNS],
    ),
    "rows x columns": ([ROWS, COLUMNS], [WHOLE, WHOLE], [Partial(), COLUMNS], [ROWS, COLUMNS]),
    "rows x rows": ([ROWS, ROWS], [SAMPLES, WHOLE], [Partial(), Partial()], [ROWS, ROWS]),
}


def run(sharding, function, *arguments):
    return ranks.run(2 * len(SHARDINGS[sharding][0]), function, sharding, *arguments)


def calls(rows, width, samples):
    """Modules, each with its inputs."""
    grid = torch.randint(rows, (samples, 3))
    ids = grid.flatten()
    ends = torch.randint(len(ids) + 1, (samples,)).sort().values
    offsets = torch.cat([tensor([0]), ends])
    size = (rows, width)
    yield nn.Embedding(*size, padding_idx=-1), (grid,)
    yield nn.Embedding(*size, scale_grad_by_freq=True), (ids.int(),)
    for mode in ("sum", "mean", "max"):
        yield nn.EmbeddingBag(*size, mode=mode), (grid,)
        yield nn.EmbeddingBag(*size, mode=mode, padding_idx=rows // 2), (ids, offsets[:-1])
    weights = torch.rand(grid.shape, requires_grad=True)
    yield nn.EmbeddingBag(*size, mode="sum"), (grid, None, weights)
    weights = torch.rand(ids.shape, requires_grad=True)
    yield nn.EmbeddingBag(*size, mode="sum", include_last_offset=True), (ids, offsets, weights)


def compare(sharding, module, inputs, wrap=lambda module: module):
    of_weight, of_inputs, of_output, of_gradient = SHARDINGS[sharding]
    ours, our_inputs = sharded(module, of_weight), [spread(each, of_inputs) for each in inputs]
    expected, output = module(*inputs), wrap(ours)(*our_inputs)
    gradient = torch.randn_like(expected)
    expected.backward(gradient)
    output.full_tensor().backward(gradient)
    if not module.scale_grad_by_freq:
        last = Shard(output.dim() - 1)
        assert [*output.placements] == [last if each == COLUMNS else each for each in of_output]
        assert [*ours.weight.grad.placements] == of_gradient
    assert_close(output.full_tensor(), expected, equal_nan=True)
    assert_close(ours.weight.grad.full_tensor(), module.weight.grad)
    if len(inputs) == 3:
        assert our_inputs[2].grad.placements == our_inputs[2].placements
        assert_close(our_inputs[2].grad.full_tensor(), inputs[2].grad)


def compare_all(sharding, *sizes):
    for module, inputs in calls(*sizes):
        compare(sharding, module, inputs)


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_outputs_and_gradients_are_those_of_one_process(sharding):
    run(sharding, compare_all, 11, 5, 7)


@pytest.mark.parametrize(
    "sharding", ["rows, a batch each", "columns", "data x rows", "rows x columns"]
)
def test_a_rank_may_have_no_rows_no_columns_or_no_samples(sharding):
    run(sharding, compare_all, 1, 1, 1)


@pytest.mark.parametrize("sharding", ["rows", "data"])
def test_the_whole_batch_may_be_empty(sharding):
    run(sharding, compare_all, 4, 2, 0)


def compare_extremes(sharding):
    inf, nan = torch.inf, torch.nan
    table = tensor([[1, -0.0, nan, -inf, -3], [0, -1, 5, -inf, -2]]).repeat(2, 1)
    table[2, 1] = 0
    module = nn.EmbeddingBag.from_pretrained(table, freeze=False, mode="max")
    compare(sharding, module, [tensor([*itertools.permutations(range(4), 2)])])
    # The sum would overflow.
    table = torch.full((4, 2), 60_000, dtype=torch.float16)
    module = nn.EmbeddingBag.from_pretrained(table, freeze=False, mode="mean")
    compare(sharding, module, [tensor([[0, 1, 2, 3]])])


def test_ties_nans_and_large_means_across_shards():
    run("rows", compare_extremes)


def compare_partial_gradient(sharding):
    from rowgrad.nn import _sharded

    for sums in {False, _sharded._SUMS_GRADIENTS}:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_sharded, "_SUMS_GRADIENTS", sums)
            module = sharded(nn.Embedding(2, 1), [ROWS])
            output = module(spread(tensor([0, 1]), [WHOLE]))
            output.backward(DTensor.from_local(torch.ones(2, 1), mesh_of(1), [Partial()]))
            assert module.weight.grad.full_tensor().tolist() == [[2], [2]]
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    output = compiled(spread(tensor([0, 1]), [WHOLE]))
    output.backward(DTensor.from_local(torch.ones(2, 1), mesh_of(1), [Partial()]))
    assert module.weight.grad.full_tensor().tolist() == [[4], [4]]


def test_a_partial_gradient_is_summed_first():
    run("rows", compare_partial_gradient)


# Any collective on a shard of this table, or on its gradient, is larger than any on a batch.
TABLE, STEPS, BATCH = (1001, 6), 3, (4, 2)


def loop(look_up, grids):
    total = 0
    for grid in grids:
        total = total / 2 + look_up(grid)
    return total


def first_carry(look_up, grids):
    """Torch's while_loop, and in 2.10 its scan, differentiate only one that needs a gradient."""
    return look_up(grids[0]) * 0


def scanned(look_up, grids):
    start = first_carry(look_up, grids)
    return scan(lambda total, grid: (total / 2 + look_up(grid), ()), start, grids)[0]


def looped_while(look_up, grids):
    def body(step, total):
        return step + 1, total / 2 + look_up(grids.index_select(0, step[None])[0])

    start = first_carry(look_up, grids)
    return while_loop(lambda step, _: step < STEPS, body, (tensor(0), start))[1]


def watch_loop(sharding, repeat, backend, mode):
    of_weight, of_inputs, _, of_gradient = SHARDINGS[sharding]
    module, grids = nn.EmbeddingBag(*TABLE, mode=mode), torch.randint(TABLE[0], (STEPS, *BATCH))
    ours, mesh = sharded(module, of_weight), mesh_of(len(of_weight))

    def distributed(grid):
        return DTensor.from_local(grid, mesh, [WHOLE] * mesh.ndim).redistribute(mesh, of_inputs)

    # Torch's scan and while_loop take no DTensor, so their bodies put it together from the shard.
    @torch.compiler.allow_in_graph
    def look_up_in(shard, grid):
        more = {} if of_gradient == of_weight else {"grad_placements": of_gradient}
        weight = DTensor.from_local(
            shard, mesh, of_weight, shape=TABLE, stride=(TABLE[1], 1), **more
        )
        return torch.func.functional_call(ours, {"weight": weight}, distributed(grid)).full_tensor()

    def model(grids):
        if repeat is loop:
            return loop(lambda grid: ours(distributed(grid)), grids).full_tensor()
        shard = ours.weight.to_local(grad_placements=of_gradient)
        return repeat(lambda grid: look_up_in(shard, grid), grids)

    call = torch.compile(model, fullgraph=True, backend=backend) if backend else model
    call(grids).sum().backward()
    ours.zero_grad()
    with watch() as seen:
        output = call(grids)
        output.square().sum().backward()
    expected = loop(module, grids)
    expected.square().sum().backward()
    assert_close(output, expected)
    assert_close(ours.weight.grad.full_tensor(), module.weight.grad)
    assert [*ours.weight.grad.placements] == of_gradient
    assert tuple(ours.weight.to_local().shape) in seen.lookups and TABLE not in seen.lookups
    assert seen.collectives and max(size for _, size in seen.collectives) <= output.numel()


@pytest.mark.parametrize(
    "sharding, repeat, backend, mode",
    [
        ("rows, a batch each", loop, None, "max"),
        ("data x columns", loop, None, "sum"),
        ("rows", loop, "inductor", "mean"),
        ("columns", loop, "aot_eager", "sum"),
        ("data x rows", loop, "aot_eager", "max"),
        ("columns", scanned, None, "sum"),
        pytest.param("data x rows", scanned, "aot_eager", "mean", marks=needs_grad_placements),
        pytest.param("rows", looped_while, None, "sum", marks=needs_from_local_in_while_loop),
    ],
)
def test_no_rank_gathers_the_table(sharding, repeat, backend, mode):
    run(sharding, watch_loop, repeat, backend, mode)


def collectives_of_one_call(sharding):
    of_weight, of_inputs, *_ = SHARDINGS[sharding]
    module = sharded(nn.EmbeddingBag(*TABLE), of_weight)
    with watch() as lookup:
        output = module(spread(torch.randint(TABLE[0], BATCH), of_inputs))
        # Each part of a sum has the whole's gradient, which older releases of torch must be told.
        placements = [WHOLE if each.is_partial() else each for each in output.placements]
        output.to_local(grad_placements=placements).sum().backward()
    with watch() as gather:
        module.weight.full_tensor()
    assert max(size for _, size in gather.collectives) >= module.weight.to_local().numel()
    return lookup.collectives


@pytest.mark.parametrize(
    "sharding, expected",
    [("rows", []), ("data x rows", []), ("columns, a batch each", [("all_gather", 4)])],
)
def test_a_lookup_sends_ids_at_most(sharding, expected):
    assert all(seen == expected for seen in run(sharding, collectives_of_one_call))


def reset_with_padding(sharding):
    for kind, padding in itertools.product((nn.Embedding, nn.EmbeddingBag), (0, 500, 501, -1)):
        module = sharded(kind(*TABLE, padding_idx=padding), SHARDINGS[sharding][0])
        with watch() as seen:
            module.reset_parameters()
        assert not seen.collectives
        is_zero = (module.weight.full_tensor() == 0).all(1)
        assert is_zero.nonzero().tolist() == [[padding % TABLE[0]]]


@pytest.mark.parametrize("sharding", ["rows", "columns"])
def test_a_reset_clears_the_padding_row_where_it_lies(sharding):
    run(sharding, reset_with_padding)


def compare_compiled_sizes(sharding):
    of_weight, of_inputs, *_ = SHARDINGS[sharding]
    module = nn.EmbeddingBag(11, 4, padding_idx=2)
    ours = sharded(module, of_weight)
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for bags in (5, 8):
        inputs = torch.randint(11, (3 * bags,)), torch.arange(bags) * 2
        output = compiled(*(spread(each, of_inputs) for each in inputs))
        assert_close(output.full_tensor(), module(*inputs))
        output.full_tensor().square().sum().backward()
        module(*inputs).square().sum().backward()
        assert_close(ours.weight.grad.full_tensor(), module.weight.grad)
    with pytest.raises(IdError, match="id 11 "):
        compiled(*(spread(each, of_inputs) for each in (inputs[0] * 0 + 11, inputs[1])))


def test_compiled_ragged_bags_of_changing_sizes():
    run("rows, a batch each", compare_compiled_sizes)


def compare_compiled_kinds(sharding):
    unpooled, *_, weighted = calls(11, 5, 7)
    for module, inputs in (unpooled, weighted):
        compare(sharding, module, inputs, torch.compile(fullgraph=True, backend="aot_eager"))


def test_compiled_rows_and_weighted_bags_keep_their_placements():
    run("data x columns", compare_compiled_kinds)


def compare_styles():
    ids = torch.randint(11, (4, 3))
    for style, given in (
        (RowwiseParallel(input_layouts=WHOLE), ids),
        (RowwiseParallel(input_layouts=SAMPLES), ids.chunk(2)[dist.get_rank()]),
        (ColwiseParallel(output_layouts=WHOLE), ids),
    ):
        theirs = torch.nn.Embedding(11, 4)
        ours = nn.Embedding.from_pretrained(theirs.weight.detach().clone(), freeze=False)
        parallelize_module(ours, mesh_of(1), style)
        outputs = ours(given), theirs(ids)
        sum(output.square().sum() for output in outputs).backward()
        assert_close(*outputs)
        assert_close(ours.weight.grad.full_tensor(), theirs.weight.grad)


def test_torchs_tensor_parallel_styles():
    ranks.run(2, compare_styles)


def run_the_manual():
    names = manual.run_examples(manual.ROOT / "docs/dtensor.md", "py", __name__="__main__")
    assert names["bags"].weight.grad.placements == (Partial(), ROWS)


@needs_grad_placements
def test_the_manuals_examples_run():
    ranks.run(4, run_the_manual)


def meet_mistakes():
    ids, plain = spread(tensor([[0, 3]]), [WHOLE]), tensor([[0, 3]])
    bag = sharded(nn.EmbeddingBag(4, 2), [ROWS])
    for call, message in (
        (lambda: bag(plain), "an input is a Tensor"),
        (lambda: bag(ids[0]), r"shapes \[\(2,\), None, None\]"),
        (lambda: bag(ids.float()), "ids is torch.float32"),
        (lambda: bag(ids[0], spread(tensor([1]), [WHOLE])), r"offsets\[0\] is 1"),
        (lambda: bag(ids[0], spread(tensor([0, 7]), [WHOLE])), "offset 7"),
        (lambda: sharded(nn.Embedding(4, 2, sparse=True), [ROWS])(ids), "sparse=False"),
        (lambda: sharded(nn.Embedding(4, 2, max_norm=2), [ROWS])(ids), "max_norm is 2"),
    ):
        with pytest.raises(ArgumentError, match=message):
            call()
    for placement, bad in itertools.product((ROWS, COLUMNS), (-1, 4)):
        with pytest.raises(IdError, match=f"id {bad} at position 1 .* has 4 rows"):
            sharded(nn.Embedding(4, 1), [placement])(spread(tensor([0, bad]), [WHOLE]))
    with implicit_replication():
        assert torch.equal(whole(bag(plain)), whole(bag(ids)))


def test_mistakes_are_named_on_every_rank():
    ranks.run(2, meet_mistakes)


def train_with_a_bad_id():
    module = sharded(nn.Embedding(4, 2), [WHOLE, ROWS])
    module(spread(tensor([1, 77]), [SAMPLES, WHOLE])).full_tensor().sum().backward()


def test_a_bad_id_in_one_batch_ends_every_rank():
    errors = ranks.outcomes(4, train_with_a_bad_id)
    assert all(isinstance(error, RuntimeError) for error in errors)
    assert all(isinstance(error, IdError) and "id 77" in str(error) for error in errors[2:])
