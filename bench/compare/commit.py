"""Our backward beside that of another commit. A process can hold only one, so each gets its own."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kit.workloads import Workload

from .contenders import Case
from .measure import Result

_ROOT = Path(__file__).parents[2]
# The other process's idle threads spin for a while before they sleep.
PAUSE_SECONDS = 0.03


def _git(*arguments: str) -> bytes:
    return subprocess.run(
        ["git", "-C", _ROOT, *arguments], stdout=subprocess.PIPE, check=True
    ).stdout


def package_of(commit: str) -> Path:
    """The folder with this commit's package, which is built once. `commit` may be such a folder."""
    if any(Path(commit).glob("rowgrad/_core*.so")):
        return Path(commit).resolve()
    digest = _git("rev-parse", "--verify", f"{commit}^{{commit}}").decode().strip()
    site = _ROOT / "build" / "commits" / digest
    if not (site / "rowgrad").is_dir():
        print(f"building {commit} in {site}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as source:
            subprocess.run(["tar", "-x", "-C", source], input=_git("archive", digest), check=True)
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
            subprocess.run([*install, "--no-build-isolation", "--target", site, source], check=True)
    return site


class Trainer:
    """A process that runs trainer.py with the package in `site`, or else with the installed one."""

    def __init__(self, site: Path | None, threads: int) -> None:
        folders = [site, _ROOT / "bench", _ROOT, os.environ.get("PYTHONPATH")]
        self._process = subprocess.Popen(
            [sys.executable, "-B", "-m", "compare.trainer", str(threads)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, folders)))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def send(self, request: object) -> None:
        print(json.dumps(request), file=self._process.stdin, flush=True)

    def receive(self) -> Any:
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            raise RuntimeError("a commit's process has ended")
        return json.loads(line)

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


@contextlib.contextmanager
def trainers(site: Path, threads: int) -> Iterator[dict[str, Trainer]]:
    with contextlib.closing(Trainer(None, threads)) as ours:
        with contextlib.closing(Trainer(site, threads)) as other:
            yield {"fused": ours, "commit": other}


def measure(both: dict[str, Trainer], workload: Workload, case: Case, rounds: int) -> list[Result]:
    for trainer in both.values():
        trainer.send([workload, case.name])
    if len({trainer.receive() for trainer in both.values()}) > 1:
        raise ArithmeticError("the other commit's step gives other bits")
    results = [Result(workload.name, case.name, name, [], [], 0) for name in both]
    for _ in range(rounds):
        for trainer, result in zip(both.values(), results, strict=True):
            time.sleep(PAUSE_SECONDS)
            trainer.send(None)
            result.add(*trainer.receive())
    return results
