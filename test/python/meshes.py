"""What the tests of DTensor weights share. All of it runs on the ranks."""

import contextlib
import copy
import functools
import math

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

ROWS, COLUMNS, WHOLE = Shard(0), Shard(1), Replicate()


@functools.cache
def mesh_of(dimensions):
    if dimensions == 1:
        return init_device_mesh("cpu", (dist.get_world_size(),))
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "table"))


def spread(tensor, placements):
    """Every rank has the same tensor, so this sends nothing."""
    if tensor is None:
        return None
    mesh = mesh_of(len(placements))
    result = distribute_tensor(tensor.detach().clone(), mesh, placements, src_data_rank=None)
    return result.requires_grad_(tensor.requires_grad)


def sharded(module, placements):
    module = copy.deepcopy(module)
    module.weight = torch.nn.Parameter(spread(module.weight, placements))
    return module


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class Seen:
    """Of gloo's collectives, each name and element count; of our lookups, each weight's shape."""

    collectives: list
    lookups: set


@contextlib.contextmanager
def watch():
    """Unlike a dispatch mode, the profiler also sees what compiled code runs."""
    seen = Seen()
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        yield seen
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    seen.collectives = [
        (event.name().removeprefix("gloo:"), math.prod(event.shapes()[0]))
        for event in events
        if event.name().startswith("gloo:")
    ]
    seen.lookups = {
        tuple(event.shapes()[1]) for event in events if event.name() == "rowgrad::lookup"
    }
