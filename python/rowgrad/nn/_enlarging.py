"""Copies a table's values, and any optimizer's state for it, into tensors that have more rows."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch_private
from .._devices import allocate
from .._distributed import is_dtensor
from .._errors import ArgumentError
from .._layout import Layout
from .._optim import _optimizer_state
from .._optim._optimizer import Group, Optimizer

# The state of torch's optimizers that does not start at zero, with the setting that it starts at.
_STARTS = {"sum": "initial_accumulator_value", "step_size": "lr"}


def with_rows(layout: Layout, rows: Mapping[str, int]) -> Layout:
    tables = [*layout.tables]
    for name, count in rows.items():
        index = layout.index_of(name)
        if layout.cached and index not in layout.keyed:
            raise ArgumentError(
                f"table '{name}' cannot be given more rows in a module that has cached tables; "
                "build a larger module, and copy the rows through table()"
            )
        # For a keyed table it is the capacity, which leaves out row 0.
        tables[index] = tables[index]._replace(rows=operator.index(count) + tables[index].is_keyed)
    return layout.replace(tables=tables)


def require_no_fewer(name: str, before: int, after: int) -> None:
    if after < before:
        raise ArgumentError(f"table '{name}' can only grow, not go from {before} rows to {after}")


def require_plain(name: str, module: torch.nn.Module) -> Tensor:
    """Returns the module's weight, unless it is sharded or parametrized."""
    weight = module._parameters.get("weight")
    if weight is None or is_dtensor(weight) or getattr(module, "_is_sharded", False):
        raise ArgumentError(f"{name}: a sharded or parametrized weight cannot be given more rows")
    return weight


class Enlargement(NamedTuple):
    """A change from one shape of a weight to a larger. A flat weight needs its two layouts too."""

    label: str
    before: torch.Size
    after: torch.Size
    layouts: tuple[Layout, Layout] | None = None

    @staticmethod
    def between(smaller: Layout, larger: Layout) -> "Enlargement":
        for before, after in zip(smaller.tables, larger.tables, strict=True):
            require_no_fewer(after.name, before.rows - after.is_keyed, after.rows - after.is_keyed)
        shapes = (torch.Size([each.weights.size]) for each in (smaller, larger))
        return Enlargement(larger.label, next(shapes), next(shapes), (smaller, larger))

    def copy(self, target: Tensor, source: Tensor) -> Tensor:
        """Copies a tensor of the old shape into one of the new, and leaves the new rows alone."""
        if source.shape != self.before:
            raise ArgumentError(
                f"{self.label}: a tensor has the shape {tuple(source.shape)}, not "
                f"{tuple(self.before)}"
            )
        if self.layouts is None:
            target[: len(source)].copy_(source.detach())
        else:
            smaller, larger = (each.weights for each in self.layouts)
            _optimizer_state.copy_tables(target, larger, source.detach(), smaller)
        return target

    def padded(self, source: Tensor, value: float = 0) -> Tensor:
        if source.is_sparse and self.layouts is None:
            indices, values = _torch_private.sparse_parts(source.detach())
            is_coalesced = source.is_coalesced()
            return torch.sparse_coo_tensor(
                indices,
                values,
                self.after,
                device=source.device,
                is_coalesced=is_coalesced,
                check_invariants=False,
            )
        target = allocate(self.after, source.dtype, source.device).fill_(value)
        return self.copy(target, source.to_dense())

    def state(
        self,
        optimizer: torch.optim.Optimizer,
        groups: Sequence[Group],
        group: Group,
        state: Any,
        weight: Tensor,
    ) -> dict[str, Any]:
        """Returns an optimizer's state for `weight`, which has the larger shape.

        The new rows get the first values that `groups` give them. `group` is the weight's own.
        """
        if isinstance(optimizer, Optimizer):
            smaller, larger = self.layouts or (None, optimizer._tables_of(0, self.after).layout)
            if smaller is not None:
                _optimizer_state.require_fit(optimizer, state, smaller)
            elif not _optimizer_state.has_fewer_rows(optimizer, state, weight, larger):
                return dict(state)
            return _optimizer_state.enlarged(
                optimizer, state, weight, larger, group, smaller, groups
            )
        result = dict(state)
        for name, value in state.items():
            if isinstance(value, Tensor) and value.shape == self.before:
                result[name] = self.padded(value, float(group.get(_STARTS.get(name, ""), 0)))
            elif isinstance(value, list) or (isinstance(value, Tensor) and value.numel() != 1):
                raise ArgumentError(
                    f"{self.label}: {type(optimizer).__name__}'s {name} has no value for each "
                    "element, so it cannot be given more rows"
                )
        return result
