"""The helper on which the distributed tests rest must not hide a failure."""

import os
import threading

import pytest
import torch
import torch.distributed as dist

import ranks


def total(value, failing_rank=None):
    if dist.get_rank() == failing_rank:
        raise KeyError(value)
    tensor = torch.tensor(value + dist.get_rank())
    dist.all_reduce(tensor)
    return tensor


def hang():
    threading.Event().wait()


def test_processes_are_kept_until_one_fails():
    first = ranks.run(2, os.getpid)
    assert ranks.run(2, total, 10) == [21, 21]
    assert ranks.run(2, os.getpid) == first
    with pytest.raises(KeyError, match="10"):
        ranks.run(2, total, 10, failing_rank=1)
    assert not set(ranks.run(2, os.getpid)) & set(first)


def test_a_death_and_a_hang_are_reported():
    with pytest.raises(RuntimeError, match="rank 0 died with status 3"):
        ranks.run(1, os._exit, 3)
    with pytest.raises(TimeoutError, match=r"ranks \[0\]"):
        ranks.run(1, hang, timeout=0.1)
