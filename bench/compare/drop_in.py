"""Models as torch users write them, beside the same after `convert` and with our optimizer."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import rowgrad

from .duel import Call, Duel, require_same_step, time_in_turns
from .measure import BATCHES, require_agreement

TITLE = "Drop-in modules against torch's"
RATE = 0.01


class _Model(nn.Module):
    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale

    def rows(self, count: int) -> int:
        return max(2, math.ceil(count * self.scale))

    def draw(self, size: int) -> Sequence[Tensor]:
        raise NotImplementedError

    def inference(self) -> Callable[..., Tensor]:
        return self


class _Tokens(_Model):
    """GPT-2's table."""

    def __init__(self, scale: float) -> None:
        super().__init__(scale)
        self.table = nn.Embedding(self.rows(50_257), 768)

    def draw(self, size: int) -> Sequence[Tensor]:
        return [torch.randint(self.table.num_embeddings, (1, size))]

    def inference(self) -> Callable[..., Tensor]:
        return self.table


class _Bags(_Model):
    """A text classifier's table, with texts of 1 to 39 words."""

    def __init__(self, scale: float) -> None:
        super().__init__(scale)
        self.table = nn.EmbeddingBag(self.rows(100_000), 64)

    def draw(self, size: int) -> Sequence[Tensor]:
        starts = torch.randint(1, 40, (size,)).cumsum(0)
        offsets = torch.cat([starts.new_zeros(1), starts[starts < size]])
        return torch.randint(self.table.num_embeddings, (size,)), offsets

    def inference(self) -> Callable[..., Tensor]:
        return self.table


class _SmallTables(_Model):
    """A dozen columns of categories."""

    def __init__(self, scale: float) -> None:
        super().__init__(scale)
        self.counts = [2, 3, 5, 7, 12, 24, 31, 60, 100, 250, 500, 1000]
        self.tables = nn.ModuleList(nn.Embedding(count, 16) for count in self.counts)

    def draw(self, size: int) -> Sequence[Tensor]:
        return [torch.stack([torch.randint(count, (size,)) for count in self.counts], 1)]

    def forward(self, columns: Tensor) -> Tensor:
        return torch.cat([table(columns[:, k]) for k, table in enumerate(self.tables)], 1)


class _TransE(_Model):
    """At the size of FB15k-237. It gives how much nearer a true tail is than a false one."""

    def __init__(self, scale: float) -> None:
        super().__init__(scale)
        self.entities = nn.Embedding(self.rows(14_541), 100)
        self.relations = nn.Embedding(237, 100)

    def draw(self, size: int) -> Sequence[Tensor]:
        tables = (self.entities, self.relations, self.entities, self.entities)
        return [torch.randint(table.num_embeddings, (size,)) for table in tables]

    def forward(self, heads: Tensor, relations: Tensor, tails: Tensor, false: Tensor) -> Tensor:
        moved = self.entities(heads) + self.relations(relations)
        near, far = (
            torch.linalg.vector_norm(moved - self.entities(t), dim=1) for t in (tails, false)
        )
        margin: Tensor = near - far
        return margin


class _Training(NamedTuple):
    column: str
    is_sparse: bool
    ours: Any
    theirs: Any  # with torch's defaults


_TRAININGS = [
    _Training("SGD", False, rowgrad.optim.SGD, torch.optim.SGD),
    _Training("Adam", False, rowgrad.optim.Adam, torch.optim.Adam),
    _Training("Sparse, SGD", True, rowgrad.optim.SGD, torch.optim.SGD),
    _Training("Sparse, SparseAdam", True, rowgrad.optim.Adam, torch.optim.SparseAdam),
]

# Each model, with the batch sizes at which it is timed, in ids or in samples.
_MODELS: dict[str, tuple[type[_Model], list[int]]] = {
    "token": (_Tokens, [1, 64, 4096]),
    "bags": (_Bags, [1, 640, 40_960]),
    "small_tables": (_SmallTables, [1, 32, 1024]),
    "transe": (_TransE, [1, 32, 1024]),
}
NAMES = list(_MODELS)


def _serve(model: _Model, batches: Sequence[Sequence[Tensor]]) -> Callable[[], Tensor]:
    forward, inputs = model.inference(), itertools.cycle(batches)
    return lambda: forward(*next(inputs))


def _train(model: _Model, optimizer: Any, batches: Sequence[Sequence[Tensor]]) -> Call:
    serve = _serve(model, batches)

    def step() -> None:
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.softplus(serve()).sum())
        optimizer.step()

    return step


def _prepared(model: _Model, is_sparse: bool) -> _Model:
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = is_sparse
    return model


def measure(name: str, rounds: int, scale: float) -> Iterator[Duel]:
    torch.manual_seed(0)
    kind, sizes = _MODELS[name]
    model = kind(scale)
    kept = dict.fromkeys(size if size < 100 else math.ceil(size * scale) for size in sizes)
    batches = {f"{name} {size}": [model.draw(size) for _ in range(BATCHES)] for size in kept}
    duel = functools.partial(time_in_turns, rounds=rounds)

    converted = rowgrad.nn.convert(copy.deepcopy(model))
    for label, own in batches.items():
        serve_ours, serve_theirs = _serve(converted, own), _serve(model, own)
        with torch.no_grad():
            require_agreement([serve_theirs()], [serve_ours()], "the output of torch")
            result = duel(label, "Inference", serve_ours, serve_theirs)
        yield result

    for column, is_sparse, our_kind, their_kind in _TRAININGS:
        ours, theirs = rowgrad.nn.convert(_prepared(model, is_sparse)), _prepared(model, is_sparse)
        optimizers = our_kind(ours.parameters(), RATE), their_kind(theirs.parameters(), RATE)
        for index, (label, own) in enumerate(batches.items()):
            our_step, their_step = (
                _train(ours, optimizers[0], own),
                _train(theirs, optimizers[1], own),
            )
            if index == 0:  # later the two have drifted apart by rounding
                require_same_step(our_step, ours.parameters(), their_step, theirs.parameters())
            yield duel(label, column, our_step, their_step)
