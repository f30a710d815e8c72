"""One optimizer for a whole model: ours for its tables, and any other for the rest."""

import collections
import inspect
import itertools
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch_private
from .._errors import ArgumentError
from .._parameters import OWNER
from . import _optimizer_checkpoints, _optimizer_state, _other_optimizers
from ._optimizer import Group, Optimizer
from ._table_groups import holding, is_for_table

_TABLES, _REST = "tables", "rest"

Factory = Callable[[list[Tensor]], torch.optim.Optimizer]


class Combined(torch.optim.Optimizer):
    """One optimizer for a whole model: one of rowgrad's for its tables, and any for the rest.

    Use it where a framework expects a single optimizer, as Lightning and Hugging Face's ``Trainer``
    do. ``param_groups`` has the groups of both optimizers, each marked with ``"part": "tables"`` or
    ``"part": "rest"``.

    Args:
        model: The model. Its tables are the parameters of its table-batched modules, and the
            weights of its :class:`rowgrad.nn.Embedding` and :class:`rowgrad.nn.EmbeddingBag`
            modules.
        tables: Makes an optimizer of :mod:`rowgrad.optim` from a list of parameters, as
            ``functools.partial(RowwiseAdagrad, lr=0.05)`` does.
        rest: Makes any optimizer for the other parameters in the same way. It is needed only if the
            model has such parameters.

    Attributes:
        defaults: The default settings that both optimizers have, which a scheduler may read.

    Raises:
        ArgumentError: The model has no table of rowgrad's. Call :func:`rowgrad.nn.convert` first.
    """

    def __init__(
        self, model: torch.nn.Module, tables: Factory, rest: Factory | None = None
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(
                f"Combined: model is a {type(model).__name__}, but must be the module itself, "
                "in which it finds the tables"
            )
        if not (found := _tables_in(model)):
            raise ArgumentError(
                "Combined: the model has no table of rowgrad's; call rowgrad.nn.convert on it first"
            )
        self._rest_factory = rest
        self._parts: dict[str, torch.optim.Optimizer] = {}
        groups = self._start_part(_TABLES, tables, found)
        if not isinstance(ours := self._parts[_TABLES], Optimizer):
            raise ArgumentError(
                f"Combined: the tables' optimizer is a {type(ours).__name__} from outside "
                "rowgrad.optim"
            )
        known = set(map(id, found))
        if others := [each for each in model.parameters() if id(each) not in known]:
            groups += self._start_part(_REST, rest, others)
            if self._parts[_REST].state:  # torch.distributed.checkpoint takes any state for all
                ours._make_state()
        # Torch's constructor adds each group, which here means no more than listing it.
        super().__init__(groups, self._common_defaults())

    def _start_part(
        self, name: str, make: Factory | None, parameters: Sequence[Tensor]
    ) -> list[Group]:
        if make is None or isinstance(make, torch.optim.Optimizer):
            raise TypeError(
                f"Combined: {name} is {'None' if make is None else 'an optimizer'}, but must make "
                "one from a list of parameters, as functools.partial(torch.optim.AdamW, lr=1e-3) "
                "does"
            )
        part = make([*parameters])
        taken = {id(each) for group in part.param_groups for each in group["params"]}
        missing = sum(each.requires_grad and id(each) not in taken for each in parameters)
        if (foreign := len(taken - set(map(id, parameters)))) or missing:
            raise ArgumentError(
                f"Combined: the optimizer for the {name} must take the parameters that it is "
                f"given, but it lacks {missing} of them and has {foreign} others"
            )
        self._parts[name] = part
        for group in part.param_groups:
            group["part"] = name
        return [*part.param_groups]

    def _common_defaults(self) -> dict[str, Any]:
        """Returns the defaults of both parts, since a scheduler assumes each is in every group."""
        first, last = (self._parts.get(name, self._parts[_TABLES]) for name in (_TABLES, _REST))
        return {name: value for name, value in last.defaults.items() if name in first.defaults}

    def __getstate__(self) -> dict[str, Any]:
        kept = ("defaults", "param_groups", "_parts")
        # The factory may be a lambda.
        return {name: getattr(self, name) for name in kept} | {"_rest_factory": None}

    # Groups and state

    def _synced_parts(self) -> dict[str, torch.optim.Optimizer]:
        """Returns both optimizers, after giving each its groups, which anyone may have changed."""
        for group in self.param_groups:
            if group.get("part") not in self._parts:
                raise ArgumentError(
                    f"Combined: a group's part is {group.get('part')!r}, but must be one of "
                    f"{[*self._parts]}; add groups with add_param_group"
                )
        for name, part in self._parts.items():
            part.param_groups = [group for group in self.param_groups if group["part"] == name]
        return self._parts

    def _ours(self) -> Optimizer:
        ours = self._synced_parts()[_TABLES]
        assert isinstance(ours, Optimizer)
        return ours

    def add_param_group(self, param_group: Group) -> None:
        """Adds a parameter group to one of the two optimizers.

        Args:
            param_group: A group as in torch. Table-batched weights go to the tables' optimizer, and
                other parameters to the other one. For the weight of a drop-in module, put
                ``"part": "tables"`` in the group.
        """
        parts = self._parts.values()
        if not any(param_group is each for part in parts for each in part.param_groups):
            self._add_to_part(param_group)
        elif any(param_group is each for each in self.param_groups):
            raise ValueError("some parameters appear in more than one parameter group")
        self.param_groups.append(param_group)

    def _add_to_part(self, group: Group) -> None:
        given = group.get("params", ()) if "table" in group else group["params"]
        group["params"] = given = [given] if isinstance(given, Tensor) else _in_order(given)
        parameters = [each[1] if isinstance(each, tuple) else each for each in given]
        held = {id(each) for other in self.param_groups for each in other["params"]}
        if not held.isdisjoint(map(id, parameters)):
            raise ValueError("some parameters appear in more than one parameter group")
        names = {_TABLES if hasattr(each, OWNER) else _REST for each in parameters}
        if "part" not in group and len(names) > 1:
            raise ArgumentError("Combined: a group has both tables and other parameters; split it")
        name = group.get("part", _TABLES if is_for_table(group) or _TABLES in names else _REST)
        if name == _REST and name not in self._parts and self._rest_factory is not None:
            self._parts[name] = self._rest_factory([group])  # type: ignore[list-item]
            self.defaults = self._common_defaults()
        elif name in self._parts:
            self._synced_parts()[name].add_param_group(group)
        else:
            raise ArgumentError(f"Combined: there is no optimizer for the part {name!r}")
        group["part"] = name

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[Tensor, Any]:
        """The state of both optimizers, as one mapping from each parameter to its state."""
        return _States(self)

    @state.setter
    def state(self, given: MutableMapping[Tensor, Any]) -> None:
        if "param_groups" in vars(self):  # or else torch's constructor would drop the parts' state
            entries = dict(given)
            self.state.clear()
            self.state.update(entries)

    def share_memory(self) -> None:
        """Moves the state of both optimizers to shared memory, for hogwild training.

        Raises:
            ArgumentError: One of the optimizers has no ``share_memory`` method.
        """
        parts: Any = self._synced_parts().values()
        for part in parts:
            if not hasattr(part, "share_memory"):
                raise ArgumentError(f"Combined: {type(part).__name__} cannot share its state")
        for part in parts:
            part.share_memory()

    # The step

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Resets the gradients of both optimizers' parameters.

        Args:
            set_to_none: Sets each ``.grad`` to ``None``. Otherwise it is filled with zeros.
        """
        for part in self._synced_parts().values():
            part.zero_grad(set_to_none)

    @_torch_private.outside_graphs
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps the tables and then the rest, so that an error in the tables changes nothing.

        An optimizer that needs the closure, as LBFGS does, goes first instead, and the tables take
        the gradient of its last call.

        Args:
            closure: A function that evaluates the model again and returns the loss.

        Returns:
            The closure's loss, or ``None`` without a closure.
        """
        parts, loss = self._synced_parts(), None
        if closure is not None and _REST in parts and _needs_closure(parts[_REST]):
            loss = parts[_REST].step(closure)
            parts[_TABLES].step()
            return loss
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for part in parts.values():
            part.step()
        return loss

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """Returns both optimizers' state and groups, in the layout of a single torch optimizer.

        It also has any entry that the other optimizer's class adds beside ``state`` and
        ``param_groups``.
        """
        parameters = [each for group in self.param_groups for each in group["params"]]
        (ours := self._ours())._complete_state()
        saved = _optimizer_checkpoints.saved(ours, parameters, super().state_dict())
        rest = self._parts.get(_REST)
        if rest is not None and type(rest).state_dict is not torch.optim.Optimizer.state_dict:
            saved.update({key: each for key, each in rest.state_dict().items() if key not in saved})
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the result of :meth:`state_dict`. Each optimizer loads its own part.

        Raises:
            ArgumentError: The saved groups differ from this optimizer's in their parts or sizes.
        """
        # As the last of the hooks, this sees what the others have made of the state dict.
        marks = _optimizer_checkpoints.marks_of(state_dict)
        with self.register_load_state_dict_pre_hook(lambda _, given: self._load(given, marks)):
            super().load_state_dict(state_dict)
        self._synced_parts()

    def _load(self, state_dict: dict[str, Any], marks: dict[int, Any]) -> dict[str, Any]:
        """Returns what is left for torch to load: the groups, as the parts have completed them."""
        saved = state_dict["param_groups"]
        found, needed = _outline(saved), _outline(self.param_groups)
        if found != needed:
            raise ArgumentError(
                f"Combined: the saved groups' parts and sizes are {found}, not {needed}"
            )
        places = {key: place for place, key in enumerate(_keys_in(saved))}
        loaded = {}
        for name, part in self._synced_parts().items():
            groups = [group for group in saved if group["part"] == name]
            keys = _keys_in(groups)
            # State under a key that is no parameter's, such as a count, stays. Ours ignores it.
            others = places.keys() - keys
            state = {key: each for key, each in state_dict["state"].items() if key not in others}
            saved_part = collections.OrderedDict(state_dict, state=state, param_groups=groups)
            own = {index: marks.get(places[key]) for index, key in enumerate(keys)}
            _torch_private.set_metadata(saved_part, {_optimizer_state.MARK: own})
            part.load_state_dict(saved_part)
            loaded[name] = iter(part.param_groups)
        completed = [next(loaded[each["part"]]) | {"params": each["params"]} for each in saved]
        return {"state": {}, "param_groups": completed}


class _States(MutableMapping[Tensor, Any]):
    """A view of both parts' state. Like any optimizer's, it makes an entry that is missing."""

    def __init__(self, optimizer: Combined) -> None:
        self._parts = optimizer._synced_parts().values()

    def _holder(self, parameter: Tensor) -> MutableMapping[Tensor, Any]:
        for part in self._parts:
            if parameter in part.state:
                return part.state
        if not isinstance(parameter, Tensor):  # such as a count, which only the rest would keep
            return [*self._parts][-1].state
        for part in self._parts:
            if holding(part.param_groups, parameter):
                return part.state
        raise KeyError("the parameter is in none of the optimizer's groups")

    def __getitem__(self, parameter: Tensor) -> Any:
        return self._holder(parameter)[parameter]

    def __setitem__(self, parameter: Tensor, state: Any) -> None:
        self._holder(parameter)[parameter] = state

    def __delitem__(self, parameter: Tensor) -> None:
        del self._holder(parameter)[parameter]

    def __contains__(self, parameter: object) -> bool:
        return any(parameter in part.state for part in self._parts)

    def get(self, parameter: Tensor, default: Any = None) -> Any:
        return self[parameter] if parameter in self else default

    def __iter__(self) -> Iterator[Tensor]:
        return itertools.chain.from_iterable(part.state for part in self._parts)

    def __len__(self) -> int:
        return sum(len(part.state) for part in self._parts)


def _tables_in(model: torch.nn.Module) -> list[Tensor]:
    # The modules depend on the optimizers.
    from ..nn._drop_in import DropIn
    from ..nn._flat_tables import FlatTables

    held = {
        id(module._parameters.get(name))
        for module in model.modules()
        if isinstance(module, DropIn | FlatTables)
        for name in ("weight", "gradient_norm")
    }
    return [each for each in model.parameters() if id(each) in held]


def _in_order(parameters: Any) -> list[Any]:
    if isinstance(parameters, set):
        raise TypeError("Combined: a group's parameters are a set, but must have an order")
    return [*parameters]


def _needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _outline(groups: list[Group]) -> list[tuple[str | None, int]]:
    return [(group.get("part"), len(group["params"])) for group in groups]


def _keys_in(groups: list[Group]) -> list[Any]:
    return [key for group in groups for key in group["params"]]


_other_optimizers.leave_alone(Combined)
