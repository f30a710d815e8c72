"""The stored runs of one process: state dicts from torch.save, and folders of tables."""

import copy
from functools import partial
from types import SimpleNamespace

import torch

from rowgrad import fbgemm, nn, optim
from stored import BAG, BEFORE, CHECKPOINT, ROWS, SAMPLES, WIDTH, Run, gradient_at, ids_at, keys_at

OTHER_SETTINGS = {"lr": 9.0, "seed": 99}


class StateDicts(Run):
    """`build` sets `module`, and `optimizers` to those that have a state dict of their own."""

    def train(self, step):
        output = self.look_up(step)
        output.backward(gradient_at(step, output.shape[1]).to(output.dtype))
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return output

    def contents(self):
        return [part.state_dict() for part in (self.module, *self.optimizers)]

    def save(self):
        torch.save(self.contents(), CHECKPOINT)

    def load(self):
        states = torch.load(CHECKPOINT, weights_only=True)
        for part, state in zip((self.module, *self.optimizers), states, strict=True):
            part.load_state_dict(state)


class Batched(StateDicts):
    """The table that the run is about, beside a plain one. The optimizer is "own" or "outside"."""

    def __init__(self, table, dtype, route, kind, **settings):
        self.table, self.dtype, self.route, self.kind = table, dtype, route, kind
        self.settings = {"lr": 0.05, "seed": 7, **settings}

    def build(self, is_opening):
        self.make(self.settings | OTHER_SETTINGS if is_opening else self.settings)

    def make(self, settings, **options):
        if self.route == "own":
            options |= {"optimizer": self.kind, **settings}
        tables = {"main": self.table, "plain": (ROWS, WIDTH)}
        features = {"main": ("main", "mean"), "plain": "plain"}
        self.module = nn.TableBatchedEmbedding(tables, features, dtype=self.dtype, **options)
        is_outside = self.route == "outside"
        self.optimizers = [self.kind(self.module.parameters(), **settings)] if is_outside else []

    def look_up(self, step):
        is_keyed = isinstance(self.table, nn.KeyedTable)
        main = keys_at(step) if is_keyed else ids_at(step)
        return self.module({"main": main, "plain": ids_at(step)}).pooled


class Folder(Batched):
    """Tables in files, whose checkpoint is the closed folder. The unbroken run is in memory."""

    def build(self, is_opening):
        self.generator_state = torch.get_rng_state()
        self.is_in_files = is_opening
        self.start(path=CHECKPOINT if is_opening else None)

    def start(self, path):
        self.make(self.settings, path=path)
        if self.route == "own" and self.module.step == 0:
            # As a scheduler would. Afterwards only the folder knows of it.
            self.module.optimizer.param_groups[0]["lr"] = 0.02

    def save(self):
        torch.set_rng_state(self.generator_state)
        twin = copy.copy(self)
        twin.start(path=CHECKPOINT)
        for step in BEFORE:
            twin.train(step)
        twin.module.close()

    def load(self):
        pass

    def contents(self):
        # The state of an optimizer outside the module shows in the bits of the steps that follow.
        return self.module.state_dict()

    def close(self):
        if self.is_in_files:
            self.module.close()


class Combined(StateDicts):
    """One optimizer for a whole model."""

    def build(self, is_opening):
        self.module = torch.nn.ModuleDict({"bags": nn.EmbeddingBag(ROWS, WIDTH, sparse=True)})
        self.module.bias = torch.nn.Parameter(torch.randn(WIDTH))
        tables = partial(optim.RowwiseAdagrad, lr=9.0 if is_opening else 0.05)
        # With powers of two, torch's step has the same bits on every processor.
        rest = partial(torch.optim.SGD, lr=9.0 if is_opening else 0.25, momentum=0.5)
        self.optimizers = [optim.Combined(self.module, tables, rest)]

    def look_up(self, step):
        return self.module.bags(ids_at(step)) + self.module.bias


class Fbgemm(StateDicts):
    def __init__(self, location, optimizer, **options):
        self.location, self.optimizer, self.options = location, optimizer, options

    def build(self, is_opening):
        kind = fbgemm.ComputeDevice["CPU" if self.location == "HOST" else "CUDA"]
        self.module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
            [(2 * ROWS, WIDTH, fbgemm.EmbeddingLocation[self.location], kind)],
            optimizer=fbgemm.OptimType[self.optimizer],
            learning_rate=9.0 if is_opening else 0.05,
            device="cpu",
            **self.options,
        )
        self.module.init_embedding_weights_uniform(-0.5, 0.5)
        self.optimizers = []

    def look_up(self, step):
        return self.module(ids_at(step).flatten(), torch.arange(SAMPLES + 1) * BAG)


class DenseFbgemm(StateDicts):
    def build(self, is_opening):
        self.module = fbgemm.DenseTableBatchedEmbeddingBagsCodegen([(ROWS, WIDTH)], use_cpu=True)
        self.optimizers = [optim.Adagrad(self.module.parameters(), 9.0 if is_opening else 0.05)]

    look_up = Fbgemm.look_up


def keyed(capacity, **options):
    return nn.KeyedTable(capacity, WIDTH, **options)


def cached(eviction):
    return nn.CachedTable(ROWS, WIDTH, cache_rows=8, eviction=eviction)


FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
PLAIN = (ROWS, WIDTH)
BY_TABLE = {"main": {"lr": 0.2, "weight_decay": 0.1}}
BY_ROW = SimpleNamespace(use_rowwise_bias_correction=True)

RUNS = {
    "keyed-growth": Batched(keyed(2), FP32, "own", optim.Adam),
    "keyed-growth-outside": Batched(keyed(2), BF16, "outside", optim.PartialRowwiseAdam),
    "keyed-lru": Batched(keyed(8, eviction="lru"), BF16, "own", optim.RowwiseAdagrad),
    "keyed-lfu": Batched(keyed(8, eviction="lfu"), FP16, "outside", optim.Adagrad),
    "keyed-admission": Batched(keyed(2, admit_after=2), FP32, "outside", optim.FTRL),
    "keyed-admission-lru": Batched(
        keyed(6, eviction="lru", admit_after=2, candidates=2), FP32, "own", optim.Adagrad
    ),
    "cached-lru": Batched(cached("lru"), FP32, "own", optim.Adam),
    "cached-lfu": Batched(cached("lfu"), BF16, "outside", optim.RowwiseAdagrad),
    "folder-own": Folder(PLAIN, BF16, "own", optim.Adam),
    "folder-outside": Folder(PLAIN, FP32, "outside", optim.PartialRowwiseAdam),
    "table-settings-own": Batched(PLAIN, FP16, "own", optim.Adam, table_settings=BY_TABLE),
    "table-settings-outside": Batched(PLAIN, FP32, "outside", optim.LAMB, table_settings=BY_TABLE),
    "nesterov": Batched(PLAIN, FP32, "outside", optim.SGD, momentum=0.7, nesterov=True),
    "bias-correction-by-row": Batched(PLAIN, FP32, "own", optim.Adam, rowwise_bias_correction=True),
    "combined": Combined(),
    "fbgemm-managed": Fbgemm("MANAGED", "EXACT_ROWWISE_ADAGRAD"),
    "fbgemm-managed-caching": Fbgemm("MANAGED_CACHING", "ADAM", cache_load_factor=0.2),
    "fbgemm-bias-correction-by-row": Fbgemm("HOST", "ADAM", extra_optimizer_config=BY_ROW),
    "fbgemm-dense": DenseFbgemm(),
}
