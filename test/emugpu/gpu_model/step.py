"""The profiled process: one side's training step, as two regions.

python -m gpu_model.step CASE SLICE DTYPE WAY RESULTS.npz
"""

import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from .batch import Batch, make_batch
from .cases import Case, standard_cases, variants
from .fused_trainer import FusedTrainer
from .memory import ZerosWithoutKernels
from .torch_trainer import TorchTrainer
from .trainer import Trainer

_region: Callable[[], AbstractContextManager[None]] = torch.cuda.profiler.profile


def _make_trainer(case: Case, way: str) -> Trainer:
    side, _, manner = way.partition(":")
    if side in ("rowgrad", "keyed"):
        from rowgrad._autograd import _early_plan  # the peers' processes need no rowgrad

        _early_plan.enabled = manner == "early"
    with ZerosWithoutKernels():  # type: ignore[no-untyped-call]
        if side == "keyed":
            from .keyed_trainer import KeyedTrainer

            return KeyedTrainer(case, manner)
        if side != "torch":
            return FusedTrainer(case, side)
        return TorchTrainer(case, is_sparse=manner == "sparse")


def _warm_up(trainer: Trainer, case: Case) -> None:
    """A first step may set things up, which is not to be counted. Its gradient is zero."""
    count = len(case.workload.tables)
    weights = [np.ones(1, np.float32)] * count if case.is_weighted else None
    ids, lengths = [np.zeros(1, np.int64)] * count, [np.ones(1, np.int64)] * count
    trainer.set_batch(Batch(ids, lengths, weights))
    trainer.forward()
    trainer.set_gradient(torch.zeros(trainer.output().shape))
    trainer.backward()
    torch.cuda.synchronize()


def _train(trainer: Trainer, batch: Batch) -> tuple[Tensor, Tensor]:
    """Returns the output and the new rows."""
    random = torch.Generator().manual_seed(1)
    tables = [trainer.locate(table, np.unique(ids)) for table, ids in enumerate(batch.ids)]
    for table, rows in tables:
        table[rows] = (torch.rand(len(rows), table.shape[1], generator=random) / 8).to(table.dtype)
    trainer.set_batch(batch)
    with _region():
        trainer.forward()
    output = trainer.output()
    trainer.set_gradient(torch.randn(output.shape, generator=random))
    with _region():
        trainer.backward()
    return output.flatten(), torch.cat([table[rows].flatten() for table, rows in tables])


def main(name: str, parts: str, dtype: str, way: str, results: str) -> None:
    warnings.filterwarnings("ignore", "TBE")  # FBGEMM reports its settings
    warnings.filterwarnings("ignore", "(?s).*EXPERIMENTAL")  # and that its Adam is not tuned
    case = (standard_cases() | variants())[name]._replace(parts=int(parts), dtype=dtype)
    trainer = _make_trainer(case, way)
    _warm_up(trainer, case)
    output, rows = _train(trainer, make_batch(case))
    np.savez(results, output=output.float().numpy(), rows=rows.float().numpy())


if __name__ == "__main__":
    main(*sys.argv[1:])
