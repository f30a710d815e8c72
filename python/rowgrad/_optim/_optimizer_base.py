"""An optimizer between its steps: its groups, their settings and its state."""

import collections
import functools
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import _core
from .._distributed import is_dtensor, refuse_queue
from .._errors import ArgumentError
from .._gradient._grad_attributes import NORMS
from .._gradient._owner import Claim, Owner, owner_of
from .._kernels import DTYPES, Settings, Tables
from .._layout import FeatureSpec, Layout, TableSpec
from .._on_disk import _stored_state
from .._parameters import OWNER
from . import _optimizer_checkpoints, _optimizer_state, _table_groups
from ._optimizer_state import FORMAT, State, is_one_row
from ._table_groups import Group

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

    from .._cached._home import Home

_SETTING_NAMES = frozenset(_core.setting_names)

TableSettings = Mapping[str, Mapping[str, Any]]

# Every optimizer of ours, so that a table that grows can find its state in each.
alive: "weakref.WeakSet[OptimizerBase]" = weakref.WeakSet()


class OptimizerBase(torch.optim.Optimizer):
    """The part of an optimizer that does not step. Its subclass Optimizer adds the step."""

    # A class names its kind and that kind's states. Settings may choose one of `_other_kinds`, as
    # momentum does for SGD, whose states begin with the same ones. An instance then replaces the
    # first two attributes by those of the kind with the most state that it has needed so far.
    _kind: str
    _state_names: tuple[str, ...] = ()
    _other_kinds: ClassVar[dict[str, tuple[str, ...]]] = {}  # with the names of their state
    _needs_whole_rows: ClassVar[bool] = True  # for a row's norm or mean, so no shard may split one
    # The settings that the first release lacked, each with the value that turns it off. A group
    # holds one only if it is given or on, since torch.distributed.checkpoint would otherwise look
    # for its key in older checkpoints too.
    _later_settings: ClassVar[dict[str, Any]] = {}
    _torch_setting: ClassVar[str | None] = None  # a setting that marks torch's state dicts

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        max_gradient: float | None,
        stochastic_rounding: bool,
        seed: int,
        table_settings: TableSettings | None,
        **settings: Any,
    ) -> None:
        self._start()
        # The ids of the parameters so far, kept only while the constructor adds its groups.
        self._held: set[int] | None = set()
        common = {"lr": lr, "max_gradient": max_gradient, "seed": seed, "format": FORMAT}
        super().__init__(params, {**common, "stochastic_rounding": stochastic_rounding, **settings})
        self._held = None
        self._require_norms(self._owners())
        for name, own in (table_settings or {}).items():
            if unknown := [key for key in own if key not in self.defaults]:
                raise ArgumentError(
                    f"table '{name}': {type(self).__name__} has no setting '{unknown[0]}'"
                )
            self.add_param_group({**own, "table": name})
        self._adopt_kind(self._kind_of(self.param_groups))
        alive.add(self)

    def _start(self) -> None:
        """Sets the attributes that are not pickled, for a new optimizer or a copy."""
        self._claims: dict[Owner, Claim] = {}
        self._tables: dict[tuple[Any, ...], Tables] = {}  # of the ordinary parameters
        self._direct_kernels: dict[str, dict[int, Any]] = collections.defaultdict(dict)  # by kind
        self._lent = _optimizer_checkpoints.Lent()
        # The homes of cached tables' state, by the weight's index and the state's name.
        self._homes: dict[int, dict[str, Home]] = {}

    def add_param_group(self, param_group: Group) -> None:
        """Adds a parameter group, as torch's optimizers do.

        Args:
            param_group: The parameters under ``"params"``, and the settings that differ from the
                defaults. A group with no parameters and with a name under ``"table"`` holds the
                settings of that table of a table-batched module, as ``table_settings`` does.
        """
        if isinstance(param_group, dict) and _table_groups.is_for_table(param_group):
            return self._add_table_group(param_group)
        # Torch goes through every earlier group for each new one, so it is shown only the first.
        earlier = self.param_groups
        self.param_groups = earlier[:1]
        given = {*param_group} if isinstance(param_group, dict) else set()
        try:
            super().add_param_group(param_group)
        finally:
            self.param_groups = earlier
        for key in self._later_settings.keys() - given:
            if not param_group[key]:
                del param_group[key]
        held = set(map(id, self._parameters())) if self._held is None else self._held
        if not held.isdisjoint(new := set(map(id, param_group["params"]))):
            raise ValueError("some parameters appear in more than one parameter group")
        self._validate(param_group)
        held |= new
        earlier.append(param_group)
        for parameter in param_group["params"]:
            self._claim(parameter)

    def _add_table_group(self, group: Group) -> None:
        name = group["table"]
        if name in _table_groups.by_name(self.param_groups):
            raise ArgumentError(f"table '{name}' has a parameter group already")
        if not self.param_groups:
            raise ArgumentError(f"table '{name}': its group must follow that of its weight")
        # A module's own optimizer is made before its weight has a layout, and is checked after.
        if layouts := self._layouts():
            _table_groups.require_tables([group], [layout for _, layout in layouts])
        holders = [each for each, layout in layouts if name in (t.name for t in layout.tables)]
        first, *others = holders or self.param_groups[:1]
        if any(each is not first for each in others):
            raise ArgumentError(
                f"table '{name}': modules in different parameter groups have a table of that name"
            )
        first = self._later_settings | first
        _table_groups.complete(group, first, [key for key in self.defaults if key in first])
        self._validate(first | group)
        key = "initial_accumulator_value"
        if key in self.defaults and group[key] != first[key]:
            if any(self.state.get(each) for each in first["params"] if owner_of(each)):
                raise ArgumentError(
                    f"table '{name}': {key} is {group[key]}, but its sums have already started; "
                    "give it in table_settings"
                )
        self.param_groups.append(group)

    def _layouts(self) -> list[tuple[Group, Layout]]:
        """Lists the group and the layout of each table-batched weight that it steps."""
        return [
            (group, owner.layout)
            for group in self.param_groups
            for owner in map(owner_of, group["params"])
            if owner is not None and owner.own_optimizer() in (None, self)
        ]

    def _claim(self, weight: Tensor) -> None:
        if (owner := owner_of(weight)) is not None and owner.own_optimizer() is None:
            self._claims[owner] = owner.claimed_by(self, weight)

    def _validate(self, group: Group) -> None:
        name = type(self).__name__
        for key in ("lr", "max_gradient", "initial_accumulator_value"):
            if key not in self.defaults:
                continue
            value = self._setting(group, key)
            if not isinstance(value, Tensor | None) and not 0 <= value < math.inf:
                raise ArgumentError(f"{name}: {key} is {value}, but must be finite and >= 0")
        if not 0 <= group["seed"] < 2**63:
            raise ArgumentError(f"{name}: seed is {group['seed']}, but must be from 0 to 2**63 - 1")
        for parameter in group["params"]:
            if parameter.requires_grad and parameter.dtype not in DTYPES:
                raise ArgumentError(
                    f"{name}: a parameter is {parameter.dtype}, but must be float32, float16 or "
                    "bfloat16"
                )
            if is_dtensor(parameter):
                self._validate_sharded(parameter, group)
        _core.validate(self._settings(group))

    def _validate_sharded(self, parameter: "DTensor", group: Group) -> None:
        from ._sharded_parameter import splits_rows_apart

        if (owner := owner_of(parameter)) is not None:
            raise refuse_queue(owner.layout.label, "FSDP")
        if any(placement.is_partial() for placement in parameter.placements):
            problem = "but must be sharded or replicated"
        elif self._reads_whole_rows(group) and splits_rows_apart(parameter):
            problem = "but each row must be on one rank; shard by rows, or use Adagrad or Adam"
        else:
            return
        raise ArgumentError(
            f"{type(self).__name__}: a parameter of shape {tuple(parameter.shape)} is placed as "
            f"{parameter.placements}, {problem}"
        )

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _owners(self) -> list[Owner]:
        """Lists the Owners of the weights that it steps, in the order of their locks."""
        found = [p for group in self.param_groups for p in group["params"] if hasattr(p, OWNER)]
        if not found:
            return []
        owners = {*map(owner_of, found)}
        return sorted((o for o in owners if o is not None and o.own_optimizer() is None), key=id)

    def _require_norms(self, owners: Sequence[Owner]) -> None:
        held = set(map(id, self._parameters())) if owners else ()
        for owner in owners:
            if owner.norm is not None and id(owner.norm) not in held:
                raise ArgumentError(
                    f"{owner.layout.label}: give the optimizer all of the module's parameters; "
                    "without gradient_norm, it would not see loss scaling"
                )

    def __getstate__(self) -> dict[str, Any]:
        # A copy must claim its weights, whether it or their modules are restored first.
        claimed = [
            (w, owner.layout) for w in self._parameters() if (owner := owner_of(w)) in self._claims
        ]
        state = {**super().__getstate__(), "_claimed": claimed, "_widest_kind": self._kind}
        for owner in map(owner_of, self._parameters() if self._homes else ()):
            if owner is not None and owner.homes is not None:
                owner.homes.open()
        return state | ({"_saved_homes": self._homes} if self._homes else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_claims" not in vars(self):
            self._start()
            self._held = None
            alive.add(self)
        self._homes = vars(self).pop("_saved_homes", self._homes)
        self._adopt_kind(vars(self).pop("_widest_kind", self._kind))
        self.defaults.update(self._later_settings | self.defaults)
        for weight, layout in vars(self).pop("_claimed", ()):
            if owner_of(weight) is None:
                Owner(layout).attach(weight, None)
            self._claim(weight)

    def _setting(self, group: Group, name: str) -> Any:
        return group[name] if name in group else self._later_settings[name]

    def _own_settings(self, group: Group) -> dict[str, Any]:
        """Picks out of a group the settings that the C++ library reads."""
        return {name: self._setting(group, name) for name in self._setting_names}

    @functools.cached_property
    def _setting_names(self) -> tuple[str, ...]:
        return tuple(_SETTING_NAMES.intersection(self.defaults))

    def _kind_of(self, groups: Sequence[Group]) -> str:
        """Returns a kind that serves all the groups. The first has the settings they share."""
        return self._kind

    def _reads_whole_rows(self, group: Group) -> bool:
        return self._needs_whole_rows

    def _settings(self, group: Group, kind: str | None = None) -> Settings:
        rounding = "stochastic" if group["stochastic_rounding"] else "nearest"
        own, kind = self._own_settings(group), kind or self._kind_of((group,))
        return Settings(kind, rounding, group["seed"], own.pop("decay", "none"), own)

    # State

    def _tables_of(
        self,
        index: int,
        whole: torch.Size,
        part: torch.Size | None = None,
        start: Sequence[int] = (),
    ) -> Tables:
        """Describes an ordinary parameter as one table.

        For a shard, `part` is its shape and `start` its place, so that it rounds as in the whole.
        """
        if (found := self._tables.get(key := (index, whole, part, start))) is None:
            shape = whole if part is None else part
            first, second, *_ = (*start, 0, 0)
            if is_one_row(whole):
                size, place = (1, shape.numel()), (0, first)
            else:
                size, place = (shape[0], shape[1:].numel()), (first, second * whole[2:].numel())
            table = TableSpec(
                f"parameter {index}", size[0], max(size[1], 1), None, False, index, *place
            )
            layout = Layout([table], [FeatureSpec(0, "none")], any_width=True)
            found = self._tables[key] = Tables(layout)
        return found

    def _layout_of(self, parameter: Tensor, index: int) -> Layout:
        return (owner_of(parameter) or self._tables_of(index, parameter.shape)).layout

    def _names_of(self, kind: str) -> tuple[str, ...]:
        return self._other_kinds.get(kind, type(self)._state_names)

    def _adopt_kind(self, kind: str) -> None:
        """Adopts a kind if it has more state than the present one."""
        if len(names := self._names_of(kind)) > len(self._state_names):
            self._kind, self._state_names = kind, names

    def _state_of(
        self, weight: Tensor, layout: Layout, group: Group, kind: str, tables: Sequence[Group] = ()
    ) -> State:
        """Returns a weight's state, after making what the kind needs and any new rows."""
        state: State = self.state.get(weight) or {}
        owner, names = owner_of(weight), self._names_of(kind)
        if state and owner is None:
            _optimizer_state.follow_growth(self, weight, layout, group)
        if not state or (names and names[-1] not in state):
            if owner is not None and owner.own_optimizer() is self:
                raise ArgumentError(
                    f"{layout.label}: these settings need {names[-1]}, which the module was made "
                    "without; give them to its constructor"
                )
            if (folder := _stored_state.folder_of(weight)) is not None:
                return _stored_state.take(self, weight, folder, kind)
            self._adopt_kind(kind)
            missing = [name for name in names if name not in state]
            new = _optimizer_state.allocate_state(self, weight, layout, missing)
            _optimizer_state.reset(self, new, layout, group, tables)
            if owner is not None and owner.homes is not None:
                owner.homes.restart(self, missing, group, tables, is_new=True)
            state = self.state[weight] = new | state
        return state

    def _parameters_with_groups(self) -> Iterator[tuple[int, Tensor, Group]]:
        """Yields each parameter's index, the parameter and its group."""
        pairs = ((each, group) for group in self.param_groups for each in group["params"])
        return ((index, *pair) for index, pair in enumerate(pairs))

    def _make_state(self) -> None:
        """Makes the state of every parameter that is trained, ahead of its first step."""
        named = _table_groups.by_name(self.param_groups)
        for index, parameter, group in self._parameters_with_groups():
            owner = owner_of(parameter)
            if type(parameter) in NORMS:
                self.state.setdefault(parameter, {})
            elif parameter.requires_grad and (owner is None or owner.own_optimizer() is None):
                layout = self._layout_of(parameter, index)
                own = _table_groups.of_each(named, group, layout) if owner else []
                self._state_of(parameter, layout, group, self._kind_of((group, *own)), own)

    def _follow_growth(self) -> None:
        for index, parameter, group in self._parameters_with_groups():
            if self.state.get(parameter) and owner_of(parameter) is None:
                layout = self._layout_of(parameter, index)
                _optimizer_state.follow_growth(self, parameter, layout, group)

    def _complete_state(self) -> None:
        """Brings the state up to date for saving, since a load resets whatever is missing."""
        self._follow_growth()
        _stored_state.take_stored(self)

    def _reset(self, state: State, layout: Layout) -> None:
        """Gives the state of a module's own optimizer its first values again."""
        group, named = self.param_groups[0], _table_groups.by_name(self.param_groups)
        tables = _table_groups.of_each(named, group, layout)
        _optimizer_state.reset(self, state, layout, group, tables)
        if (owner := owner_of(group["params"][0])) is not None and owner.homes is not None:
            owner.homes.restart(self, state, group, tables)

    def share_memory(self) -> None:
        """Makes all the state now, and moves it to memory that other processes can share.

        For hogwild training, call this and the model's ``share_memory()`` before the processes
        start.

        Raises:
            ArgumentError: The state of some parameter lies in files.
        """
        _stored_state.refuse_sharing(self)
        self._make_state()
        for state in self.state.values():
            for tensor in state.values():
                tensor.share_memory_()

    def state_dict(self) -> dict[str, Any]:
        """Returns the state and the parameter groups, in torch's layout.

        As in torch, the tensors share the state's memory and so follow later steps. Loading another
        state dict does not change them. The state of keyed tables is a copy, listed by key.
        """
        self._complete_state()
        return _optimizer_checkpoints.saved(self, self._parameters(), super().state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the state and the groups' settings.

        Unlike torch's optimizers, it keeps the state in float32 whatever the parameters' dtype.

        Args:
            state_dict: The result of :meth:`state_dict`. ``SGD``, ``Adagrad`` and ``SparseAdam``
                also take that of torch's class of the same name.

        Raises:
            ArgumentError: The state is for other tables or shapes, has a later format, or uses an
                option of torch's that this optimizer lacks.
        """
        _optimizer_checkpoints.load(self, state_dict, super().load_state_dict)
