"""The parts of the GPU path that can be tried without one, and the rest where there is one."""

import pytest
import torch

from plain_torch import make_batch, make_module
from rowgrad import optim
from rowgrad._devices import FaultWatch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def test_a_fault_is_seen_once_its_copy_has_been_asked_for():
    flag = torch.zeros(1, dtype=torch.int32)
    watch = FaultWatch(flag.data_ptr(), flag.device)
    flag += 1
    assert not watch.has_seen_fault()
    watch.request()
    assert watch.has_seen_fault()
    watch.clear()
    assert not watch.has_seen_fault() and flag == 1


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_gpu_gives_the_bits_of_the_cpu_from_a_side_stream(dtype):
    on_cpu, on_gpu = make_module(dtype=dtype), make_module(dtype=dtype).cuda()
    side = torch.cuda.Stream()
    for module in (on_cpu, on_gpu):
        optimizer = optim.Adam(module.parameters())
        batch = [each.to(module.weight.device) for each in make_batch(0, 5000)]
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            output = module(*batch)
            gradient = output.detach() * 2
        torch.cuda.current_stream().wait_stream(side)
        output.backward(gradient)
        optimizer.step()
    assert torch.equal(on_gpu.weight.cpu(), on_cpu.weight)


@needs_gpu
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
