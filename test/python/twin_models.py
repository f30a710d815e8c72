"""One model with its optimizers, built twice: on rowgrad, and on plain torch in float64."""

import copy
import functools
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from plain_torch import PlainTables, make_batch
from rowgrad import optim
from rowgrad.nn import Table, TableBatchedEmbedding

ROWS = 4  # of every lookup's output
LAYOUTS = {
    "single": ({"a": Table(6, 4)}, [("a", "sum")]),
    "mixed": (
        {"a": Table(5, 3), "frozen": Table(4, 2, frozen=True), "b": Table(7, 8, padding_idx=2)},
        [("a", "sum"), ("b", "mean"), ("frozen", "sum"), ("b", "sum")],
    ),
    "max": (
        {"a": Table(5, 2, padding_idx=0), "unread": Table(3, 2), "b": Table(6, 5)},
        [("b", "max"), ("a", "mean"), ("b", "sum")],
    ),
    "unpooled": (
        {"a": Table(5, 4, padding_idx=3), "b": Table(6, 3)},
        [("a", "none"), ("b", "none")],
    ),
}
# With a small eps, Adagrad hides a gradient's scale and magnifies its rounding.
SETTINGS = {"SGD": {"lr": 0.25}, "Adagrad": {"lr": 0.25, "eps": 0.5}}


def noise(seed, like):
    """The same float32 values for both twins."""
    random = torch.Generator().manual_seed(seed)
    return torch.randn(like.shape, generator=random, device="cpu").to(like)


def weighted(values):
    return values * noise(values.numel(), values)


# Each keeps the shape, and hands its operands one gradient or views of one.
JOINS = {
    "add": lambda x, y: x + y,
    "add views": lambda x, y: (x.reshape(1, *x.shape) + y.unsqueeze(0)).view(x.shape),
    "add transposed": lambda x, y: (x.t() + y.t()).t(),
    "broadcast": lambda x, y: x + y[0],
    "expand": lambda x, y: weighted(x.expand(2, -1, -1) + y).sum(0),
    "cat rows": lambda x, y: weighted(torch.cat([x, y])).view(2, *x.shape).sum(0),
    "cat columns": lambda x, y: weighted(torch.cat([y, x], 1)).view(ROWS, 2, -1).sum(1),
    "stack": lambda x, y: weighted(torch.stack([x, y], -1)).sum(-1),
    "gate": lambda x, y: x * y.tanh(),
}
OPERANDS = ["positions", "sparse", "lookup", "weighted lookup", "itself"]
CHECKPOINTS = [None, "plain", "reentrant"]
HEADS = {
    "weighted": lambda x: weighted(x).sum(),
    "sum": lambda x: x.sum() / 4,
    "sine": lambda x: x.sin().sum(),
    "slice": lambda x: weighted(x[1:, ::2]).sum(),
    # Its gradient has no storage, which torch's own modules do not survive.
    "sign": lambda x: (x * 0 if x.dtype is torch.float64 else x.sgn()).sum(),
}


class Loss(NamedTuple):
    seed: int = 0
    stages: tuple = ()  # each has a join, an operand and a checkpoint
    head: str = "weighted"
    has_penalty: bool = False

    def without_reentry(self):
        """Torch refuses it in a backward pass for some inputs only."""
        return self._replace(stages=[(*stage[:2], stage[2] and "plain") for stage in self.stages])


class FlatPlainTables(PlainTables):
    """With one weight, packed like the module's."""

    def __init__(self, module, tables, features):
        nn.Module.__init__(self)
        self.tables, self.features = tables, features
        self.starts = {name: module.table(name).storage_offset() for name in tables}
        self.weight = nn.Parameter(module.weight.detach().double())

    def table(self, name, flat=None):
        flat, (rows, width, *_) = self.weight.detach() if flat is None else flat, self.tables[name]
        return flat[self.starts[name] :][: rows * width].view(rows, width)

    @property
    def weights(self):
        return {
            name: self.table(name, None if table.frozen else self.weight)
            for name, table in self.tables.items()
        }


class Model(nn.Module):
    def __init__(self, layout, tables):
        super().__init__()
        self.layout, self.tables = layout, tables
        self.given = []  # the tensors that the latest loss passed to the tables
        specs, features = LAYOUTS[layout]
        widths = [specs[name].width for name, _ in features]
        width = max(widths) if layout == "unpooled" else sum(widths)
        self.positions = nn.Parameter(torch.randn(ROWS, width))
        self.gain = nn.Parameter(torch.ones(1))
        self.sparse = nn.Embedding(5, width, sparse=not isinstance(tables, FlatPlainTables))

    def dense_parameters(self):
        """Torch cannot clip a sparse gradient."""
        return [*self.tables.parameters(), self.positions, self.gain]

    def look_up(self, seed, is_weighted=False):
        if self.layout == "unpooled":
            ids = torch.randint(5, (ROWS,), generator=torch.Generator().manual_seed(seed))
            batch = ids, torch.arange(ROWS + 1)
        else:
            batch = make_batch(seed, ROWS, *LAYOUTS[self.layout])
        batch = [each.to(self.gain.device) for each in batch]
        if is_weighted and self.layout in ("single", "mixed"):
            batch.append(noise(seed, batch[0].to(self.gain.dtype)) * self.gain.tanh())
        self.given += [each.detach() for each in batch]
        return self.tables(*batch)

    def look_up_one(self, row):
        """In every bag."""
        offsets = torch.arange(len(LAYOUTS[self.layout][1]) + 1, device=self.gain.device)
        return self.tables(torch.full_like(offsets[1:], row), offsets)

    def forward(self, loss, may_share=True):
        self.given = []
        hidden = self.look_up(loss.seed)
        for seed, (join, operand, kind) in enumerate(loss.stages, loss.seed + 1):
            stage = functools.partial(self.stage, join, operand, seed, may_share)
            # Torch itself lets two such parameters share the memory of one gradient.
            may_share &= operand not in ("positions", "sparse")
            if kind is None:
                hidden = stage(hidden)
            else:
                hidden = checkpoint(stage, hidden, use_reentrant=kind == "reentrant")
        return hidden

    def stage(self, join, operand, seed, may_share, hidden):
        if operand == "itself":
            return JOINS[join](hidden, hidden)
        if operand.endswith("lookup"):
            return JOINS[join](hidden, self.look_up(seed, operand == "weighted lookup"))
        other = self.positions
        if operand == "sparse":
            other = self.sparse((torch.arange(ROWS, device=hidden.device) * seed) % 5)
        return JOINS[join](hidden, other if may_share else other * 1)

    def loss(self, loss):
        total = HEADS[loss.head](self(loss._replace(stages=()) if loss.head == "sign" else loss))
        return total + self.tables.weight.square().sum() / 8 if loss.has_penalty else total


class Twin:
    """`main` and `own` name optimizers: the one outside the module, and any inside it."""

    def __init__(self, layout, main, own):
        self.replaced = None  # an optimizer that is still alive
        self.model = self.make_model(layout, own)
        self.make_optimizers(main)

    def make_optimizers(self, main):
        model = self.model
        others = [model.positions, model.gain, model.sparse.weight]
        groups = [{"params": [*model.tables.parameters()]}, {"params": others}]
        self.optimizer = getattr(self.library, main)(groups, **SETTINGS[main])
        decaying = {"params": model.dense_parameters(), "momentum": 0.5, "weight_decay": 0.125}
        self.foreign = torch.optim.SGD([decaying, {"params": [model.sparse.weight]}], lr=0.125)

    def gradients(self):
        return [each.grad for each in self.model.dense_parameters() if each.grad is not None]

    def values(self):
        tables = {name: self.model.tables.table(name) for name in LAYOUTS[self.model.layout][0]}
        named = self.model.named_parameters()
        others = {name: each for name, each in named if not name.startswith("tables.")}
        return {
            name: each.detach().to("cpu", torch.float64, copy=True)
            for name, each in (tables | others).items()
        }

    def saved_parts(self):
        return [self.model, self.optimizer, self.foreign]

    def save(self):
        return copy.deepcopy([part.state_dict() for part in self.saved_parts()])

    def load(self, saved):
        for part, state in zip(self.saved_parts(), copy.deepcopy(saved), strict=True):
            part.load_state_dict(state)


class RowgradTwin(Twin):
    library = optim

    def __init__(self, layout, main, own, device):
        self.device = device
        super().__init__(layout, main, own)

    def make_model(self, layout, own):
        options = {"optimizer": getattr(optim, own), **SETTINGS[own]} if own else {}
        return Model(layout, TableBatchedEmbedding(*LAYOUTS[layout], **options)).to(self.device)

    @property
    def own(self):
        return self.model.tables.optimizer

    def backward(self, output, *arguments, **options):
        output.backward(*arguments, **options)

    def step(self, optimizer, scaler=None):
        optimizer.step() if scaler is None else scaler.step(optimizer)


class PlainTwin(Twin):
    """Plain torch, but for the differences that the manual states, which are all in `step`."""

    library, device = torch.optim, "cpu"

    def make_model(self, layout, own):
        tables = FlatPlainTables(TableBatchedEmbedding(*LAYOUTS[layout]), *LAYOUTS[layout])
        self.own = getattr(torch.optim, own)([tables.weight], **SETTINGS[own]) if own else None
        return Model(layout, tables).double()

    def saved_parts(self):
        return super().saved_parts() + ([self.own] if self.own else [])

    def backward(self, output, *arguments, **options):
        output.backward(*arguments, **options)
        if self.own:
            self.step(self.own)

    def step(self, optimizer, scaler=None):
        tables, is_rowgrads = self.model.tables, optimizer is not self.foreign
        kept = []
        for name, table in tables.tables.items():
            if table.frozen:
                kept.append(tables.table(name))
            elif table.padding_idx is not None and is_rowgrads:
                kept.append(tables.table(name)[table.padding_idx])
        before, steps = [each.clone() for each in kept], []
        with optimizer.register_step_post_hook(lambda *_: steps.append(optimizer)):
            optimizer.step() if scaler is None else scaler.step(optimizer)
        for view, values in zip(kept, before, strict=True):
            view.copy_(values)
        if steps and is_rowgrads:
            tables.weight.grad = None  # used up

    def take_values(self, twin):
        """So that rounding does not add up over a program, or change which row is the greatest."""
        for name, parameter in self.model.named_parameters():
            parameter.detach().copy_(twin.model.get_parameter(name).detach())
