"""A whole training step of the DLRM example, in which torch's threads share the cores."""

import time

import torch
from torch import Tensor

from examples.dlrm import criteo, data, model, training
from kit.draw import TableShape
from kit.workloads import Workload

from .contenders import CASES, Contender, contenders

ROWS = 200_000
WIDTH = 64
BATCH_SIZE = 2048
BATCHES = 8


class _Embeddings(torch.nn.Module):
    def __init__(self, contender: Contender) -> None:
        super().__init__()
        self.contender = contender

    def forward(self, ids: Tensor, offsets: Tensor) -> Tensor:
        return self.contender.forward(ids.long(), offsets.long())


def time_steps(rounds: int, scale: float, device: str) -> dict[str, list[float]]:
    """Milliseconds a step with each library's fused row-wise Adagrad, for each round."""
    rows, size = max(2, int(ROWS * scale)), max(1, int(BATCH_SIZE * scale))
    tables = [TableShape(rows, WIDTH, 1, 1)] * criteo.CATEGORIES
    workload = Workload("dlrm", tables, size, "", "sum", device)
    ours, _, *peers = contenders(workload, CASES["rowwise_fp32"])
    batches = list(data.generate(BATCHES * size, rows).to(device).batches(size))

    trainers = {}
    for contender in (ours, *peers):
        torch.manual_seed(0)
        network = model.DLRM(_Embeddings(contender), WIDTH).to(device)
        trainers[contender.name] = network, torch.optim.Adagrad(network.parameters(), 0.001)

    def run(name: str) -> list[float]:
        return [training.step(*trainers[name], batch).item() for batch in batches]

    our_losses, *others = map(run, trainers)
    for losses in others:
        torch.testing.assert_close(losses, our_losses, rtol=0.01, atol=0.01)
    times: dict[str, list[float]] = {name: [] for name in trainers}
    for _ in range(rounds):
        for name, own in times.items():
            start = time.perf_counter()
            run(name)
            own.append((time.perf_counter() - start) / BATCHES * 1e3)
    return times
