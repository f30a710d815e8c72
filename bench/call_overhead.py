"""Prints what a tiny call through the PyTorch modules costs, beside torch's own."""

import time
from collections.abc import Callable

import torch

import rowgrad


def microseconds(call: Callable[[], object]) -> float:
    """The best of many short runs, which leaves out the machine's other work."""
    best = float("inf")
    for _ in range(200):
        start = time.perf_counter()
        for _ in range(20):
            call()
        best = min(best, time.perf_counter() - start)
    return best / 20 * 1e6


def measure(name: str, module: torch.nn.Module, *inputs: torch.Tensor) -> None:
    gradient = torch.ones_like(module(*inputs))
    with torch.no_grad():
        serving = microseconds(lambda: module(*inputs))
    training = microseconds(lambda: module(*inputs))
    both = microseconds(lambda: module(*inputs).backward(gradient))
    print(f"{name:32}{serving:10.1f}{training:10.1f}{both:16.1f}")


def main() -> None:
    ids, offsets = torch.arange(8), torch.tensor([0, 4, 8])
    print(f"{'microseconds a call':32}{'no_grad':>10}{'forward':>10}{'with backward':>16}")
    fused = rowgrad.nn.TableBatchedEmbedding({"table": (10, 4)}, optimizer=rowgrad.optim.SGD)
    measure("rowgrad TableBatchedEmbedding", fused, ids, offsets)
    for owner, nn in (("rowgrad", rowgrad.nn), ("torch", torch.nn)):
        measure(f"{owner} EmbeddingBag", nn.EmbeddingBag(10, 4), ids, offsets[:-1])
        measure(f"{owner} Embedding", nn.Embedding(10, 4), ids)


if __name__ == "__main__":
    main()
