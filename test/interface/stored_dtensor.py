"""The stored runs whose weight is a DTensor, which torch.distributed.checkpoint saved."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from checkpoint import flattened
from rowgrad import nn, optim
from stored import CHECKPOINT, ROWS, WIDTH, Run, gradient_at, ids_at


def whole(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


class Sharded(Run):
    """Under FSDP2 if there is no placement. Every rank looks up the whole batch."""

    saved_on = 2
    also_opens_on = also_resumes_on = (1, 4)

    def __init__(self, placement, kind):
        self.placement, self.kind = placement, kind

    def build(self, is_opening):
        self.mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        self.module = nn.EmbeddingBag(ROWS, WIDTH, mode="sum")
        if self.placement is None:
            fully_shard(self.module, mesh=self.mesh)
        else:
            weight = distribute_tensor(self.module.weight, self.mesh, [self.placement])
            self.module.weight = torch.nn.Parameter(weight)
        self.optimizer = self.kind(self.module.parameters(), lr=9.0 if is_opening else 0.05)

    def train(self, step):
        ids = ids_at(step)
        if self.placement is not None:
            ids = distribute_tensor(ids, self.mesh, [Replicate()])
        whole(self.module(ids)).backward(gradient_at(step))
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self):
        weights, optimizer = get_state_dict(self.module, self.optimizer)
        return {"model_state_dict": weights, "optim_state_dict": optimizer}

    def save(self):
        dcp.save(self.state(), checkpoint_id=CHECKPOINT)

    def load(self):
        state = self.state()
        dcp.load(state, checkpoint_id=CHECKPOINT)
        set_state_dict(self.module, self.optimizer, **state)

    def contents(self):
        return {path: whole(value) for path, value in flattened(self.state()).items()}


RUNS = {
    "dtensor-rows": Sharded(Shard(0), optim.PartialRowwiseAdam),
    "dtensor-columns": Sharded(Shard(1), optim.Adam),
    "fsdp2": Sharded(None, optim.RowwiseAdagrad),
}
