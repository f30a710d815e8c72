"""Trains the DLRM under TorchRec, on rowgrad's kernels and on its own, and then in one process.

Start it with `./run sharded`. It fails unless our final loss is that of the one process.
"""

import argparse
import copy
import functools
import itertools
import math
import operator
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
import torchrec
from torch import Tensor, nn
from torch.distributed.optim.apply_optimizer_in_backward import _apply_optimizer_in_backward
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.optim import Optimizer
from torchrec.distributed import DistributedModelParallel, embeddingbag, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import RowWiseAdagrad

import rowgrad.torchrec

from .data import Examples, generate
from .model import DLRM, NAMES, make_embeddings
from .options import at_least
from .progress import Progress
from .training import step

_RATE = 0.02
_FUSED = {"lr": _RATE, "eps": 1e-10}  # the default eps of rowgrad.optim, and not of TorchRec
_TOLERANCE = 1e-4


class Collection(nn.Module):
    """TorchRec's tables, called as DLRM calls its embeddings."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        configs = [
            torchrec.EmbeddingBagConfig(rows, width, name, feature_names=[name]) for name in NAMES
        ]
        self.tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        _apply_optimizer_in_backward(RowWiseAdagrad, self.tables.parameters(), dict(_FUSED))

    def forward(self, ids: Tensor, offsets: Tensor) -> Tensor:
        pooled = self.tables(torchrec.KeyedJaggedTensor(NAMES, ids, offsets=offsets)).to_dict()
        return torch.cat([pooled[name] for name in NAMES], dim=1)


class MultiHot(nn.Module):
    """Turns each id into a bag of itself and fixed random ids, as MLPerf does with Criteo's log."""

    def __init__(self, embeddings: nn.Module, rows: int, bag_size: int) -> None:
        super().__init__()
        self.embeddings = embeddings
        generator = torch.Generator().manual_seed(0)
        self._bags = torch.randint(rows, (rows, bag_size), generator=generator, dtype=torch.int32)
        self._bags[:, 0] = torch.arange(rows)

    def forward(self, ids: Tensor, offsets: Tensor) -> Tensor:
        bags = self._bags.index_select(0, ids)
        output: Tensor = self.embeddings(bags.flatten(), offsets * bags.shape[1])
        return output


def step_in_parts(size: int, model: DLRM, optimizer: Optimizer, batch: Examples) -> Tensor:
    """One lookup and one update, but the dense network takes each rank's part of the batch in turn.

    Its gradient then adds up as the ranks' does. Training would amplify any other rounding.
    """
    optimizer.zero_grad()
    parts = zip(batch.batches(size), model.embeddings(*batch.bags()).split(size), strict=True)
    losses = [
        binary_cross_entropy_with_logits(model.dense(part.counts, embedded), part.labels)
        for part, embedded in parts
    ]
    loss = torch.stack(losses).mean()
    torch.autograd.backward(loss)
    optimizer.step()
    return loss.detach()


def shard(
    tables: rowgrad.nn.TableBatchedEmbedding,
    dense: nn.Module,
    options: argparse.Namespace,
    sharder: object,
) -> nn.Module:
    """Returns a sharded model that starts from the weights of `tables` and `dense`."""
    collection = Collection(options.rows, options.width)
    model = DLRM(MultiHot(collection, options.rows, options.bag_size), options.width)
    model.set_submodule("dense", copy.deepcopy(dense))
    # Whole tables: split by columns, each part would keep its own row-wise state.
    ranks = itertools.cycle(range(dist.get_world_size()))
    places = {name: sharding_plan.table_wise(next(ranks)) for name in NAMES}
    plan = sharding_plan.construct_module_sharding_plan(
        collection.tables, places, device_type="cpu"
    )
    sharded: nn.Module = DistributedModelParallel(
        model, plan=ShardingPlan({"embeddings.embeddings.tables": plan}), sharders=[sharder]
    )
    collection.tables.load_state_dict(
        {f"embedding_bags.{name}.weight": tables.table(name) for name in NAMES}
    )
    return sharded


class Run:
    """A model in training, with the loss and the time of each step."""

    def __init__(self, model: nn.Module, take_step: Callable[..., Tensor] = step) -> None:
        dense = [parameter for name, parameter in model.named_parameters() if "dense." in name]
        self._model = model
        self._take_step = take_step
        self._optimizer = torch.optim.Adagrad(dense, lr=_RATE)
        self._losses: list[float] = []
        self.seconds: list[float] = []

    def advance(self, batch: Examples) -> None:
        start = time.perf_counter()
        self._losses.append(self._take_step(self._model, self._optimizer, batch).item())
        self.seconds.append(time.perf_counter() - start)

    def final_loss(self) -> float:
        """The mean over the last tenth of the steps."""
        return statistics.fmean(self._losses[-math.ceil(len(self._losses) / 10) :])

    def milliseconds(self) -> float:
        return 1000 * statistics.median(self.seconds)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run sharded", description=__doc__)
    add = parser.add_argument
    add("--steps", type=at_least(1), default=200, help="(%(default)s)")
    add("--rows", type=at_least(2), default=40_000, help="in each table (%(default)s)")
    add("--width", type=at_least(4), default=64, help="of each table (%(default)s)")
    add("--bag-size", type=at_least(1), default=32, help="ids for a category (%(default)s)")
    add("--batch-size", type=at_least(1), default=256, help="on each rank (%(default)s)")
    options = parser.parse_args(arguments)
    if options.width % 4:
        parser.error(f"--width is {options.width}, but FBGEMM needs a multiple of 4")
    return options


def _train_in_turns(runs: list[Run], batches: list[Examples], size: int) -> None:
    """The runs take turns, so that whatever else the machine does slows them alike."""
    rank = dist.get_rank()
    with Progress(f"on {dist.get_world_size()} ranks", len(batches)) as progress:
        for index, batch in enumerate(batches):
            for run in runs[:: 1 if index % 2 else -1]:
                dist.barrier()
                run.advance(batch[rank * size : (rank + 1) * size])
            if rank == 0:
                progress.show(index + 1)


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    rows, width, size = options.rows, options.width, options.batch_size
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    tables = make_embeddings(rows, width, _RATE)
    whole = DLRM(MultiHot(tables, rows, options.bag_size), width)
    batches = [*generate(options.steps * size * ranks, rows).batches(size * ranks)]

    ours = Run(
        shard(tables, whole.dense, options, rowgrad.torchrec.EmbeddingBagCollectionSharder())
    )
    stock = Run(shard(tables, whole.dense, options, embeddingbag.EmbeddingBagCollectionSharder()))
    _train_in_turns([ours, stock], batches, size)
    losses = torch.tensor([ours.final_loss(), stock.final_loss()], dtype=torch.float64) / ranks
    dist.all_reduce(losses)
    dist.destroy_process_group()
    if rank > 0:
        return

    alone = Run(whole, functools.partial(step_in_parts, size))
    with Progress("in one process", len(batches)) as progress:
        for index, batch in enumerate(batches):
            alone.advance(batch)
            progress.show(index + 1)
    our_loss, stock_loss = losses.tolist()
    print(f"{'':26}final loss  median step")
    print(f"{'rowgrad, one process':26}{alone.final_loss():10.6f}")
    for name, loss, run in (("rowgrad", our_loss, ours), ("stock TorchRec", stock_loss, stock)):
        print(f"{f'{name}, {ranks} ranks':26}{loss:10.6f}{run.milliseconds():10.1f} ms")
    ratio = statistics.median(map(operator.truediv, stock.seconds, ours.seconds))
    print(f"Step for step, stock TorchRec takes {ratio:.2f} times as long.", flush=True)
    if not math.isclose(our_loss, alone.final_loss(), rel_tol=_TOLERANCE):
        sys.exit(f"dlrm: the sharded loss differs from one process's by more than {_TOLERANCE:.2%}")


if __name__ == "__main__":
    main()
