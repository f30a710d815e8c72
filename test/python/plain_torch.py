"""The table-batched module and the optimizers, written again in plain torch."""

import itertools

import torch
import torch.nn.functional as F

from rowgrad import optim
from rowgrad.nn import Table, TableBatchedEmbedding

TABLES = {"user": Table(9, 4), "item": Table(30, 6, padding_idx=2), "hour": Table(3, 1)}
FEATURES = [("user", "sum"), ("item", "mean"), ("hour", "sum"), ("item", "sum")]
OPTIMIZERS = [getattr(optim, name) for name in optim.__all__ if name != "Combined"]


def here():
    """The device that the test runs on."""
    return torch.get_default_device().type


def on_device(values):
    """Moves a test's parameters there, but for those on the meta device."""
    return [each.to(here()) if getattr(each, "is_cpu", False) else each for each in values]


def make_module(start=0, /, **options):
    torch.manual_seed(start)
    return TableBatchedEmbedding(TABLES, FEATURES, **options)


def make_batch(seed, size=5, tables=TABLES, features=FEATURES):
    """`size` is a number of samples, or one for each feature."""
    random = torch.Generator().manual_seed(seed)
    sizes = [size] * len(features) if isinstance(size, int) else size
    lengths = [torch.randint(4, (count,), generator=random, device="cpu") for count in sizes]
    ids = [
        torch.randint(tables[name][0], (int(own.sum()),), generator=random, device="cpu")
        for (name, _), own in zip(features, lengths, strict=True)
    ]
    return torch.cat(ids).to(here()), F.pad(torch.cat(lengths).cumsum(0), (1, 0)).to(here())


def loss_of(module, seed):
    return (module(*make_batch(seed)) - 1).square().sum()


class PlainTables(torch.nn.Module):
    def __init__(self, module, tables=TABLES, features=FEATURES):
        super().__init__()
        self.tables, self.features = tables, features
        self.weights = torch.nn.ParameterDict()
        for name, table in tables.items():
            copy = module.table(name).to(torch.float32, copy=True)
            self.weights[name] = torch.nn.Parameter(copy, requires_grad=not table.frozen)

    def forward(self, ids, offsets, per_sample_weights=None, batch_sizes=None):
        sizes = batch_sizes or [(len(offsets) - 1) // len(self.features)] * len(self.features)
        firsts = [0, *itertools.accumulate(sizes)]
        outputs = [
            self.pool(name, mode, ids, offsets[first : last + 1], per_sample_weights)
            for (name, mode), first, last in zip(self.features, firsts, firsts[1:], strict=False)
        ]
        if self.features[0][1] == "none":
            width = max(table.width for table in self.tables.values())
            return torch.cat([F.pad(each, (0, width - each.shape[1])) for each in outputs])
        return torch.cat([o.flatten() for o in outputs]) if batch_sizes else torch.cat(outputs, 1)

    def pool(self, name, mode, ids, offsets, sample_weights):
        weight, padding = self.weights[name], self.tables[name].padding_idx
        own = slice(offsets[0], offsets[-1])
        if mode == "none":
            return F.embedding(ids[own], weight, padding)

        def bags(weight, mode, **options):
            starts = (offsets - offsets[0])[:-1]
            return F.embedding_bag(
                ids[own], weight, starts, mode=mode, padding_idx=padding, **options
            )

        if sample_weights is None:
            return bags(weight, mode)
        total = bags(weight, "sum", per_sample_weights=sample_weights[own])
        return total / bags(torch.ones_like(weight), "sum").clamp(1) if mode == "mean" else total


def assert_same_tables(module, plain, **tolerance):
    for name, weight in plain.weights.items():
        torch.testing.assert_close(module.table(name).float(), weight.detach(), **tolerance)


def touched_rows(name, ids, offsets):
    samples = (len(offsets) - 1) // len(FEATURES)
    rows = torch.zeros(TABLES[name].rows, 1, dtype=torch.bool)
    for index, (table, _) in enumerate(FEATURES):
        if table == name:
            rows[ids[offsets[index * samples] : offsets[(index + 1) * samples]]] = True
    if TABLES[name].padding_idx is not None:
        rows[TABLES[name].padding_idx] = False
    return rows


def formula(name, w, g, m, v, step, lr, weight_decay, momentum=0, nesterov=False):
    """One step of docs/numerics.md on all rows. Returns the weights and both states.

    For bias correction by row, `step` is a column of counts.
    """

    def length(rows):
        return rows.norm(dim=1, keepdim=True)

    def ratio(above, below):
        return torch.where((above == 0) | (below == 0), 1, above / below)

    if name == "SGD":
        g = g + weight_decay * w
        m = momentum * m + g
        return w - lr * (g + momentum * m if nesterov else m), m, v
    if name in ("Adagrad", "FTRL"):  # the same, while FTRL's own settings are 0
        v = v + g * g
        return w - lr * g / (v.sqrt() + 1e-10), m, v
    if name == "RowwiseAdagrad":
        v = v + (g + weight_decay * w).square().mean(1, keepdim=True)
        rate = lr / (v.sqrt() + 1e-10)
        return (1 - rate * weight_decay) * w - rate * g, m, v
    if name == "LARS":
        scale = 1e-3 * length(w) / (length(g) + weight_decay * length(w))
        scale = torch.where((length(w) == 0) | (length(g) == 0), 1, scale)
        m = 0.9 * m + lr * scale * (g + weight_decay * w)
        return w - m, m, v
    m = 0.9 * m + 0.1 * g
    v = 0.999 * v + 0.001 * (g.square().mean(1, keepdim=True) if "Rowwise" in name else g * g)
    if name == "SparseAdam":
        return w - lr * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step) * m / (v.sqrt() + 1e-8), m, v
    u = m / (1 - 0.9**step) / ((v / (1 - 0.999**step)).sqrt() + 1e-8) + weight_decay * w
    return w - lr * (ratio(length(w), length(u)) if "LAMB" in name else 1) * u, m, v
