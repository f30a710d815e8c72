"""Takes one fused step with whichever rowgrad is installed."""

import torch

import rowgrad
from rowgrad.nn import Table, TableBatchedEmbedding

model = TableBatchedEmbedding({"items": Table(10, 4)})
optimizer = rowgrad.optim.SGD(model.parameters(), lr=0.5)
expected = model.table("items").clone()
expected[7] -= 1
model(torch.tensor([7, 7]), torch.tensor([0, 2])).sum().backward()
optimizer.step()
assert torch.equal(model.table("items"), expected)
print(rowgrad.__file__, "trains")
if rowgrad._core.host_backend == "cpu":
    print("the CPU has its tuned kernels")
