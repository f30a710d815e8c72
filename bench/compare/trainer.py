"""One side of commit.py. Each line that it reads names a workload to load, or asks for a round."""

import functools
import hashlib
import json
import sys
from collections.abc import Callable
from typing import Any

import torch

from kit.draw import TableShape
from kit.workloads import Workload

from .contenders import CASES, our_contenders
from .measure import BATCHES, free_memory, run, time_round


def _load(fields: list[Any], case: str) -> tuple[str, Callable[[], object]]:
    """Returns a hash of the output after one step, and a function that times a round."""
    name, tables, *rest = fields
    workload = Workload(name, [TableShape(*table) for table in tables], *rest)
    torch.manual_seed(0)
    ours = our_contenders(workload, CASES[case])[0]
    inputs = [ours.prepare(batch) for batch in workload.draw(BATCHES)]
    gradient = torch.randn_like(ours.forward(*inputs[0]))
    run(ours, inputs[0], gradient)
    output = ours.forward(*inputs[0]).detach().view(torch.uint8).cpu()
    digest = hashlib.sha256(output.numpy().tobytes()).hexdigest()
    return digest, functools.partial(time_round, ours, inputs, gradient)


def main() -> None:
    torch.set_num_threads(int(sys.argv[1]))
    for line in sys.stdin:
        answer: object
        if (request := json.loads(line)) is not None:
            next_round: Callable[[], object] = free_memory  # lets go of the last tables
            free_memory()
            answer, next_round = _load(*request)
        else:
            answer = next_round()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
