"""Counts instructions for a lookup. `./run compare --instructions` runs it in callgrind.

The counts include Python's, FBGEMM's generated loops, and our checks of the ids.
"""

import os
import re
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from kit.workloads import standard_workloads

from .contenders import CASES, contenders

SCALE = 0.25  # of rows and batch, which keeps the lookups for each row


def _tell_callgrind(*arguments: str) -> None:
    command = ["callgrind_control", *arguments, str(os.getpid())]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"LD_PRELOAD": ""})


def count(call: Callable[[], object], folder: Path) -> int:
    _tell_callgrind("--instr=on")
    call()
    _tell_callgrind("--dump")
    _tell_callgrind("--instr=off")
    total = 0
    for dump in folder.glob("dump.*"):
        total += sum(map(int, re.findall(r"^totals: (\d+)", dump.read_text(), flags=re.M)))
        dump.unlink()
    return total


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    overhead = count(lambda: None, folder)
    print(f"{'instructions a lookup':25}{'forward':>9}{'backward':>10}")
    for workload in standard_workloads(SCALE):
        if workload.name not in ("uniform", "zipf"):
            continue
        (batch,) = workload.draw(1)
        for side in contenders(workload, CASES["rowwise_fp32"]):
            if side.name == "deferred":
                continue
            forward = partial(side.forward, *side.prepare(batch))
            gradient = torch.randn_like(forward())
            torch.autograd.backward(forward(), gradient)  # so that all code has been generated
            calls = forward, partial(torch.autograd.backward, forward(), gradient)
            counts = [(count(call, folder) - overhead) / len(batch.ids) for call in calls]
            print(f"{workload.name:15}{side.name:10}{counts[0]:9.0f}{counts[1]:10.0f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
