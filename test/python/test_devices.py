"""The parts of the GPU path that can be tried without one, and the rest where there is one."""

import pytest
import torch

from plain_torch import make_batch, make_module
from rowgrad import optim
from rowgrad._devices import FaultWatch


def test_a_fault_is_seen_once_its_copy_has_been_asked_for():
    flag = torch.zeros(1, dtype=torch.int32)
    watch = FaultWatch(flag.data_ptr(), flag.device)
    flag += 1
    assert not watch.has_seen_fault()
    watch.request()
    assert watch.has_seen_fault()
    watch.clear()
    assert not watch.has_seen_fault() and flag == 1


@pytest.mark.gpu
def test_a_bad_id_on_a_gpu_changes_nothing_and_is_raised_once():
    module = make_module(optimizer=optim.SGD, dtype=torch.float16).cuda()
    before = module.weight.clone()
    ids, offsets = (each.cuda() for each in make_batch(0))
    with pytest.raises(IndexError, match="'user'"):
        module(ids + 100, offsets).sum().backward()
        module.check()
    assert torch.equal(module.weight, before)
    module(ids, offsets).sum().backward()
    assert module.check() == 0 and module.step == 1
