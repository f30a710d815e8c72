"""Runs a module-level function on real gloo processes, which talk over loopback.

    def total(value):
        tensor = torch.tensor(value + dist.get_rank())
        dist.all_reduce(tensor)
        return tensor

    assert ranks.run(2, total, 10) == [21, 21]

Arguments and results are pickled, so pass plain tensors. The processes serve one call after
another. A rank that raises exits, as it would in a job, and the next call gets new processes.
"""

import atexit
import contextlib
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from unittest import mock

import torch
import torch.distributed as dist

TIMEOUT = 600  # Seconds. Only a hang should reach it, however busy the machine.

_pools = {}


def run(world_size, function, *args, timeout=TIMEOUT, **kwargs):
    """Each rank's result. If ranks fail, raises the error that came first."""
    results = outcomes(world_size, function, *args, timeout=timeout, **kwargs)
    errors = [result for result in results if isinstance(result, BaseException)]
    if errors:
        raise min(errors, key=lambda error: getattr(error, "raised_at", 0))
    return results


def outcomes(world_size, function, *args, timeout=TIMEOUT, **kwargs):
    """Each rank's result or exception. Raises TimeoutError if a rank gives neither."""
    job = pickle.dumps((function, args, kwargs))
    pool = _pools.pop(world_size, None) or _Pool(world_size)
    try:
        results = pool.call(job, timeout)
    except BaseException:
        pool.close()
        raise
    if any(isinstance(result, BaseException) for result in results):
        pool.close()
    else:
        _pools[world_size] = pool
    return results


@contextlib.contextmanager
def alone():
    """Makes this process the only rank of a group."""
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE="1"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield
        finally:
            dist.destroy_process_group()


@atexit.register
def close():
    """Ends the idle processes."""
    while _pools:
        _pools.popitem()[1].close()


class _Pool:
    def __init__(self, world_size):
        # The server pays for the slow imports once, and the ranks are forked from it.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(
            ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp", "pytest"]
            + (["torchrec"] if "torchrec" in sys.modules else [])
        )
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(world_size):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, world_size, os.path.join(self.folder.name, "store"))
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def call(self, job, timeout):
        deadline = time.monotonic() + timeout
        for pipe in self.pipes:
            pipe.send_bytes(job)
        results = [self._receive(rank, deadline) for rank in range(len(self.pipes))]
        if any(result is _SILENT for result in results):
            cause = next((result for result in results if isinstance(result, BaseException)), None)
            silent = [rank for rank, result in enumerate(results) if result is _SILENT]
            raise TimeoutError(f"ranks {silent} gave no answer in {timeout} s") from cause
        return results

    def _receive(self, rank, deadline):
        pipe = self.pipes[rank]
        if not pipe.poll(max(0, deadline - time.monotonic())):
            return _SILENT
        try:
            result, trace, raised_at = pickle.loads(pipe.recv_bytes())
        except (EOFError, ConnectionError):
            self.processes[rank].join()
            return RuntimeError(f"rank {rank} died with status {self.processes[rank].exitcode}")
        if trace:
            result.__cause__ = Exception(f"on rank {rank}:\n{trace}")
            result.raised_at = raised_at
        return result

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


_SILENT = object()


def _serve(pipe, rank, world_size, store):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))
    torch.set_num_threads(1)
    try:
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=world_size)
        while True:
            function, args, kwargs = pickle.loads(pipe.recv_bytes())
            torch.manual_seed(0)
            torch.compiler.reset()
            pipe.send_bytes(pickle.dumps((function(*args, **kwargs), None, None)))
    except BaseException as error:  # pytest's own failures are no Exception.
        pipe.send_bytes(pickle.dumps((_portable(error), traceback.format_exc(), time.monotonic())))
    finally:
        os._exit(1)  # Closes the sockets, which frees the ranks that wait for this one.


def _portable(error):
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
