"""The step that all the optimizers share.

A step is all or nothing. It first goes through every parameter and prepares an action for it, which
is where any error is raised, and only then runs the actions.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _core, _torch_private
from .._devices import readable
from .._distributed import is_dtensor
from .._gradient._grad_attributes import NORMS
from .._gradient._owner import Owner, owner_of
from .._gradient._update import prepare_update
from .._interrupts import Uninterrupted
from .._kernels import Batch, DirectGroup, Settings, Step
from .._layout import Layout, TableSpec
from .._parameters import own_gradient
from . import _other_optimizers, _table_groups
from ._loss_scaling import stepped_in_backward, warn_of_scaled_steps
from ._optimizer_base import OptimizerBase
from ._optimizer_state import State, is_one_row
from ._other_optimizers import HOOKS
from ._table_groups import Group as Group

_PLAIN = frozenset((Tensor, torch.nn.Parameter))

Action = Callable[[], object]  # one that has been checked, and cannot fail


def _has_nonzero(gradient: Tensor) -> bool:
    if is_dtensor(gradient):
        from ._sharded_parameter import has_nonzero

        return has_nonzero(gradient)
    return gradient.is_sparse or bool(gradient.any())


class Optimizer(OptimizerBase):
    """The base of the classes in rowgrad.optim, which only declare their settings and state."""

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps ``step`` for hooks and the profiler. Torch calls this, and you need not.

        Torch's own wrapper costs more than a small step, so it runs only if a hook is registered or
        a profiler is running.
        """
        marked = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: Optimizer, *arguments: Any, **keywords: Any) -> Any:
            if _torch_private.is_watched() or _torch_private.has_step_hooks(self, HOOKS):
                return marked(self, *arguments, **keywords)
            return func(self, *arguments, **keywords)

        return step

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Resets the gradients, and drops any that table-batched modules have deferred.

        Args:
            set_to_none: Sets each ``.grad`` to ``None``. Otherwise it is filled with zeros.
        """
        if set_to_none and not _torch_private.is_watched():
            if _PLAIN.issuperset(map(type, parameters := self._parameters())):
                for parameter in parameters:
                    parameter.grad = None
                return
        super().zero_grad(set_to_none)

    @_torch_private.outside_graphs
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. If it refuses the step, none has changed.

        The step uses up the gradient of a table-batched module, so a second step leaves those
        tables alone. Ctrl-C waits until the step has ended. On a GPU, an earlier lookup's bad id
        may be raised after the step has run.

        Args:
            closure: A function that evaluates the model again and returns the loss.

        Returns:
            The closure's loss, or ``None`` without a closure.
        """
        warn_of_scaled_steps()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        owners = self._owners()
        if owners:
            self._require_norms(owners)
        if not self.state and self._is_asked_for_state():
            self._make_state()
            return loss
        with Uninterrupted(), torch.set_grad_enabled(False), contextlib.ExitStack() as stack:
            for owner in owners:
                stack.enter_context(owner.lock)
            for action in [*self._prepare(stack)]:
                action()
        return loss

    def _is_asked_for_state(self) -> bool:
        """Whether this step is only torch.distributed.checkpoint's way to make the state.

        It takes a first step with a rate of zero and gradients of zeros. A real step would count,
        and decay or a limit on the norm would change the weights.
        """
        if any(group["lr"] != 0 for group in self.param_groups):
            return False
        trained = [each for each in self._parameters() if each.requires_grad]
        gradients = [own_gradient(each) for each in trained if type(each) not in NORMS]
        return all(each is not None and not _has_nonzero(each) for each in gradients)

    def _prepare(self, stack: contextlib.ExitStack) -> Iterator[Action]:
        """Yields the step's actions. It raises any error that they could, and changes nothing."""
        first, seen, named = 0, set(), {}
        if len(self.param_groups) > 1 and (named := _table_groups.by_name(self.param_groups)):
            _table_groups.require_tables(self.param_groups, [each for _, each in self._layouts()])
        for group in self.param_groups:
            if not group["params"]:
                continue
            settings, parameters = self._settings(group), group["params"]
            direct_group, position = self._direct_group(group, first, settings), 0
            while position < len(parameters):
                if direct_group is not None:
                    direct = _core.DirectStep(direct_group)
                    if (end := direct.take(position)) > position:
                        yield direct.run
                    if (position := end) == len(parameters):
                        break
                parameter, index = parameters[position], first + position
                if (owner := owner_of(parameter)) is None:
                    if type(parameter) not in NORMS and parameter.grad is not None:
                        yield from self._prepare_parameter(parameter, index, group, settings, stack)
                elif owner.own_optimizer() is None and owner not in seen:
                    seen.add(owner)
                    self._claim(parameter)
                    yield from self._prepare_tables(parameter, owner, group, settings, named)
                position += 1
            first += len(parameters)

    def _direct_group(self, group: Group, first: int, settings: Settings) -> DirectGroup | None:
        """Describes a group for DirectStep, or returns None for a rate such as one on a GPU.

        Plain parameters on the CPU need no plan, so neighbouring ones are stepped in one call.
        """
        rate = group["lr"]
        if not isinstance(rate, float | int):
            if not (isinstance(rate, Tensor) and rate.is_cpu):
                return None
            rate = float(rate)
        clamp, kind = float(group["max_gradient"] or 0), settings.kind
        names, kernels = self._names_of(kind), self._direct_kernels[kind]
        make = functools.partial(self._kernels_and_state, group, kind)
        return DirectGroup(
            group["params"], first, settings, rate, clamp, names, self.state, kernels, make
        )

    def _kernels_and_state(
        self, group: Group, kind: str, parameter: Tensor, index: int
    ) -> tuple[_core.Kernels, State]:
        tables = self._tables_of(index, parameter.shape)
        kernels = tables.kernels(parameter, parameter.dtype, kind)
        return kernels, self._state_of(parameter, tables.layout, group, kind)

    def _step_for(self, weight: Tensor, state: State, group: Group, settings: Settings) -> Step:
        states, rate = [state[name] for name in self._names_of(settings.kind)], group["lr"]
        if isinstance(rate, Tensor):
            rate = float(rate) if rate.is_cpu else rate.to(weight.device)
        clamp = float(group["max_gradient"] or 0)
        return Step(settings, weight, states, state["step"], rate, clamp)

    def _step_for_tables(
        self,
        weight: Tensor,
        layout: Layout,
        group: Group,
        settings: Settings,
        named: dict[str, Group],
    ) -> Step:
        if own := _table_groups.of_each(named, group, layout):
            settings = settings._replace(kind=self._kind_of((group, *own)))
        state = self._state_of(weight, layout, group, settings.kind, own)
        step = self._step_for(weight, state, group, settings)
        if not own:
            return step
        each = [settings if it is group else self._settings(it, settings.kind) for it in own]
        # The kernels for these settings are kept until they differ, and a tensor that a scheduler
        # writes in place would always equal itself.
        each = [it._replace(numbers={k: float(v) for k, v in it.numbers.items()}) for it in each]
        return step._replace(
            table_rates=_table_groups.rates(own, layout, weight.device),
            table_settings=None if all(it == settings for it in each) else each,
        )

    def _prepare_tables(
        self,
        weight: Tensor,
        owner: Owner,
        group: Group,
        settings: Settings,
        named: dict[str, Group],
    ) -> Iterator[Action]:
        """Yields the actions for a table-batched weight. `named` has the tables' own groups."""
        if not owner.has_gradient(weight):
            return
        if owner.slots is not None:
            owner.slots.before_step(self)
        step = self._step_for_tables(weight, owner.layout, group, settings, named)
        if (update := prepare_update(owner, step)) is not None:
            run = functools.partial(_run, update, weight)
            yield run if owner.homes is None else functools.partial(owner.homes.run_step, run)
        yield functools.partial(owner.use_up, weight)
        if owner.norm is not None and owner.own_optimizer() is None:
            self.state.setdefault(owner.norm, {})  # torch.distributed.checkpoint wants an entry

    def _step_in_backward(self, weight: Tensor, owner: Owner) -> None:
        """Takes the step of a module's own optimizer."""
        group, named = self.param_groups[0], _table_groups.by_name(self.param_groups)
        for action in [*self._prepare_tables(weight, owner, group, self._settings(group), named)]:
            action()
        _torch_private.count_as_stepped(self)
        stepped_in_backward.add(owner)

    def _prepare_parameter(
        self,
        parameter: Tensor,
        index: int,
        group: Group,
        settings: Settings,
        stack: contextlib.ExitStack,
    ) -> Iterator[Action]:
        """Yields the action for an ordinary parameter that DirectStep has declined."""
        gradient = parameter.grad
        if gradient is None or parameter.numel() == 0:
            return
        tables = self._tables_of(index, parameter.shape)
        weight, state = parameter, self._state_of(parameter, tables.layout, group, settings.kind)
        if is_dtensor(parameter):
            from ._sharded_parameter import own_part

            gathers = self._reads_whole_rows(group) and is_one_row(parameter.shape)
            part = stack.enter_context(own_part(parameter, gradient, state, gathers))
            if part.weight.numel() == 0:
                yield functools.partial(state["step"].add_, 1)  # a checkpoint may take it from here
                return
            weight, gradient, state, start = part
            tables = self._tables_of(index, parameter.shape, weight.shape, start)
        batch, values = _rows_of(gradient, tables.layout.tables[0])
        reduction = tables.reduce(weight.dtype, [batch], [values])
        update = tables.prepare(reduction, self._step_for(weight, state, group, settings))
        yield functools.partial(_run, update, weight)


def _run(update: _core.Update, weight: Tensor) -> None:
    update.run()
    _torch_private.increment_versions([weight])


def _rows_of(gradient: Tensor, table: TableSpec) -> tuple[Batch, Tensor]:
    """Turns an ordinary gradient into the batch and gradient that a lookup would have left."""
    if gradient.is_sparse and gradient.sparse_dim() == 1 and table.rows == len(gradient):
        indices, values = _torch_private.sparse_parts(gradient)
        ids = indices[0]
    else:
        ids, values = torch.arange(table.rows, device=gradient.device), gradient.to_dense()
    offsets = torch.arange(2, device=ids.device) * len(ids)
    return Batch(ids, offsets), readable(values).reshape(len(ids), table.width)


_other_optimizers.leave_alone(Optimizer)
