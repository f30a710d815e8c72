"""Keeps the caches of a module's cached tables in step with their homes in host memory.

Either side may have the newer rows, but never both:

    a step                 puts the caches ahead
    `open`                 sends their rows home, where a user may then read and write them
    the next call or step  reads the cached rows again, each into the slot that it has

A home is laid out as `Layout.at_home`, so it has room for the tables that are not cached too. They
are copied there for a state dict. While a view or a state dict lives, every step ends with `open`.
"""

import functools
import gc
import operator
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _core
from .._devices import is_capturing
from .._errors import ArgumentError
from .._kernels import Places
from .._layout import Layout
from .._mapped._by_key import parts_for
from .._mapped._slots import Slots, maps_of
from .._optim import _optimizer_state
from .._optim._table_groups import Group
from .._parameters import values_of
from ._home import Home, Purpose
from ._mirror import plain_parts
from ._prefetch import Prefetches
from ._weight_guard import WeightGuard, clear_unused_values

if TYPE_CHECKING:
    from .._optim._optimizer_base import OptimizerBase

LOOKUPS_BEFORE_WARNING = 16

# The optimizer of a state, or None; the name; the home; and the flat tensor on the device.
_Pair = tuple["OptimizerBase | None", str, Home, Tensor]


class Homes:
    """The homes of one module, and which side is ahead.

    The module's Slots hold this. It holds the weight's home, and each optimizer holds the homes of
    its own state.
    """

    def __init__(self, layout: Layout, weight: Tensor) -> None:
        self._weight = Home(layout.at_home.weights.size, weight.dtype, weight.device)
        clear_unused_values(layout, weight)
        self._start()

    def _start(self) -> None:
        self._slots: Callable[[], Any] = lambda: None
        self._served: Callable[[], OptimizerBase | None] = lambda: None  # whose state is cached
        self._states: weakref.WeakKeyDictionary[Any, dict[str, Home]] = weakref.WeakKeyDictionary()
        self._is_ahead, self._is_open = False, True
        self._slow_lookups = 0
        self.prefetches, self.guard = Prefetches(), WeightGuard()

    def __getstate__(self) -> dict[str, Any]:
        return {"_weight": self._weight}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def attach(self, slots: Slots) -> None:
        self._slots = weakref.ref(slots)

    @property
    def slots(self) -> Slots:
        slots: Slots = self._slots()
        return slots

    # Where things lie

    def of_state(self, optimizer: "OptimizerBase") -> dict[str, Home]:
        if (found := self._states.get(optimizer)) is None:
            weight = self.slots.owner.weight()
            place = next(k for k, each in enumerate(optimizer._parameters()) if each is weight)
            found = self._states[optimizer] = optimizer._homes.setdefault(place, {})
        return found

    def home(self, optimizer: "OptimizerBase | None", name: str) -> Home:
        weight = self.slots.owner.weight()
        if optimizer is None or name == "weight":
            return self._weight.fit(weight.device, weight.dtype)
        if name not in (homes := self.of_state(optimizer)):
            raise ArgumentError(
                f"{self.slots.layout.label}: the optimizer's {name} has been assigned, so it has "
                "only the cached rows; use the optimizer's load_state_dict"
            )
        return homes[name].fit(weight.device, torch.float32)

    def make(self, optimizer: "OptimizerBase", name: str) -> Home:
        """Returns the home of one of an optimizer's states, which it makes if there is none."""
        if name not in (homes := self.of_state(optimizer)):
            size = parts_for(optimizer, name)(self.slots.layout.at_home).size
            homes[name] = Home(size, torch.float32, self.slots.map.device)
        return self.home(optimizer, name)

    def _pairs(self, optimizers: Iterable["OptimizerBase | None"]) -> list[_Pair]:
        weight = self.slots.owner.weight()
        pairs: list[_Pair] = [(None, "weight", self.home(None, "weight"), weight)]
        for optimizer in filter(None, optimizers):
            state = optimizer.state.get(weight, {})
            names = [name for name in state if name != "step"]
            pairs += [(optimizer, name, self.home(optimizer, name), state[name]) for name in names]
        return pairs

    def _all_pairs(self) -> list[_Pair]:
        return self._pairs({self.slots.optimizer(), *self._states})

    def complete(self, places: Places, optimizer: Any, names: Sequence[str]) -> Places:
        states = [self.home(optimizer, name).host for name in names]
        return places._replace(home_weight=self.home(None, "weight").host, home_states=states)

    def restart(
        self,
        optimizer: "OptimizerBase",
        names: Iterable[str],
        group: Group,
        tables: Sequence[Group],
        is_new: bool = False,
    ) -> None:
        """Gives these states their first values at home, as they have just got on the device."""
        self._wait()
        names = [name for name in names if name != "step"]
        for name in names if is_new else ():  # whoever holds the earlier state keeps its values
            self.of_state(optimizer).pop(name, None)
        state = {name: self.make(optimizer, name).host for name in names}
        _optimizer_state.reset(optimizer, state, self.slots.layout.at_home, group, tables)
        if not is_new:
            self.accept_state(optimizer)

    def _state_in(self, optimizer: "OptimizerBase | None") -> Iterable[Tensor]:
        state = {} if optimizer is None else optimizer.state.get(self.slots.owner.weight(), {})
        return [each for name, each in state.items() if name != "step"]

    def accept_state(self, optimizer: "OptimizerBase | None") -> None:
        """Tells the guard that the writes to the state on the device were rowgrad's own."""
        self.guard.accept(*self._state_in(optimizer))

    def follow(self) -> None:
        """Follows a weight that has been moved or cast. `open` must have come before that."""
        self.prefetches = Prefetches()
        self._all_pairs()
        clear_unused_values(self.slots.layout, self.slots.owner.weight())

    # From the caches to the homes

    def _wait(self) -> None:
        if (device := self.slots.map.device).type == "cuda":
            torch.cuda.synchronize(device)

    def open(self) -> None:
        """Sends the newest rows home, so that the homes are the tables until the next call."""
        with self.slots.owner.lock:
            self._wait()
            self._check_caches(pairs := self._all_pairs(), may_wait=True)
            lost = self._take_writes(pairs)
            self._send_home()
            self._require_none(lost)
            self.merge_plain_tables()

    def _send_home(self) -> None:
        slots = self.slots
        if self._is_ahead:
            self.prefetches.wait()
            places, kind = slots.places_of(self._served())
            kernels = slots.owner.tables.kernels(places.weight, places.weight.dtype, kind)
            _core.Maps(kernels).flush(places)
            self._wait()
        self._is_ahead, self._is_open = False, True

    def merge_plain_tables(self) -> None:
        """Makes the plain tables agree with their copies in a state dict, if one is alive."""
        if all(home.mirror is None for home in self._every_home()):
            return
        layout, clash = self.slots.layout, None
        with self.slots.owner.lock:
            for optimizer, name, home, flat in self._all_pairs():
                if (mirror := home.mirror) is not None:
                    home.mirror = mirror if home.is_lent("saved") else None
                    there, here = map(parts_for(optimizer, name), (layout.at_home, layout))
                    if mirror.merge(plain_parts(layout, there, home.host, here, flat)):
                        clash = name
        if clash is not None:
            raise ArgumentError(
                f"{layout.label}: a plain table's {clash} was written both through a state dict "
                "and through a view, and has the state dict's values; call flush() between them"
            )

    def _take_writes(self, pairs: list[_Pair]) -> str | None:
        """Returns the name of a tensor that was written while the caches were ahead of it."""
        written = [name for _, name, home, _ in pairs if home.take_written()]
        if written and self._is_ahead:
            return written[0]
        self._is_open |= bool(written)
        return None

    def _require_none(self, lost: str | None) -> None:
        if lost is not None:
            raise ArgumentError(
                f"{self.slots.layout.label}: their {lost} was written through a state dict or a "
                "view while newer rows lay on the device, and those rows have not taken the "
                "write; write it again, and next time call flush() or state_dict() first"
            )

    def _check_caches(self, pairs: list[_Pair], may_wait: bool) -> None:
        """Raises for a write to a flat tensor on the device."""
        layout, weight, guard = self.slots.layout, self.slots.owner.weight(), self.guard
        is_whole_written = guard.take_whole_written(weight)
        names = guard.take_written((name, flat) for _, name, _, flat in pairs)
        if is_whole_written and self._is_ahead:
            names.append("weights_dev")
        if not names and may_wait and guard.is_filled(layout, weight):
            names.append("weight")
        if not (names or is_whole_written):
            return
        effect = "at most the rows that were cached" if self._is_ahead else "none of their rows"
        self._send_home()
        clear_unused_values(layout, weight)
        if names:
            raise ArgumentError(
                f"{layout.label}: `{names[0]}` has been written, as by an initializer or an "
                f"average, but it holds only the caches of the cached tables, so {effect} took "
                "the write; write through table(name) or optimizer_state(name)"
            )

    # From the homes to the caches

    def before_use(self, optimizer: "OptimizerBase | None") -> None:
        """Brings the caches up to date for a lookup or a step with this optimizer's state."""
        slots = self.slots
        if slots.map.is_cuda and is_capturing():
            raise ArgumentError(
                f"{slots.layout.label}: cached tables cannot be captured in a CUDA graph, whose "
                "replays would hide that their homes are out of date"
            )
        self._check_caches(pairs := self._pairs([optimizer]), may_wait=self._is_open)
        lost = self._take_writes(pairs)
        if lost is not None or optimizer is not self._served():
            self._send_home()
            self._served = (lambda: None) if optimizer is None else weakref.ref(optimizer)
        self._require_none(lost)
        if self._is_open:
            self.merge_plain_tables()
            is_viewed = self.is_viewed()
            # Each step will copy all that is cached, so that should be little.
            self._empty() if is_viewed and not slots.in_use.all() else self._read_again(pairs)
            self._is_open = is_viewed

    def _every_home(self) -> list[Home]:
        return [self._weight, *(home for each in self._states.values() for home in each.values())]

    def is_viewed(self) -> bool:
        """Whether a user holds a tensor that must stay right."""
        return any(home.is_lent("live", "saved") for home in self._every_home())

    def _empty(self) -> None:
        slots, nothing = self.slots, torch.empty(3, 0, dtype=torch.int64, device="cpu")
        maps = maps_of(slots.owner.tables, slots.map)
        for index in slots.layout.cached:
            if (counts := slots.counts(index)).size:
                maps.write(slots.map, index, nothing, nothing, counts)

    def _read_again(self, pairs: list[_Pair]) -> None:
        layout = self.slots.layout
        for index in layout.cached:
            keys = self.slots.read(index).rows[0].to(self.slots.map.device)
            for optimizer, name, home, flat in pairs:
                parts_of = parts_for(optimizer, name)
                if len(keys) and len(cache := parts_of(layout).view(values_of(flat), index)):
                    whole = parts_of(layout.at_home).view(home.on_device, index)
                    torch.index_select(whole, 0, keys, out=cache[1 : len(keys) + 1])

    def before_step(self, optimizer: "OptimizerBase") -> None:
        self.before_use(optimizer if optimizer._state_names else self.slots.optimizer())

    def run_step(self, run: Callable[[], object]) -> None:
        self._is_ahead, self._is_open = True, False
        try:
            run()
        finally:
            self.guard.accept_step(self.slots.owner.weight(), *self._state_in(self._served()))
        self.prefetches.note_stream(self.slots.map.device)
        if self.is_viewed():
            self._send_home()
            self.merge_plain_tables()

    def before_lookup(self, ids: Tensor) -> None:
        self.prefetches.before_lookup(ids)
        self._slow_lookups = self._slow_lookups + 1 if self.is_viewed() else 0
        if self._slow_lookups == LOOKUPS_BEFORE_WARNING:
            gc.collect()  # the holder may be a dead cycle
            if self.is_viewed():
                warnings.warn(
                    f"{self.slots.layout.label}: a state dict or a view of a cached table is still "
                    "alive, so each step copies its rows home and the cache stays empty; delete "
                    "it, and ask for a new one when it is needed",
                    RuntimeWarning,
                    stacklevel=2,
                )

    def after_lookup(self) -> None:
        """Waits for a GPU to finish with the homes if a user could write them right away."""
        if self._is_open:
            self._wait()

    # For a user's code

    def view(
        self,
        optimizer: "OptimizerBase | None",
        name: str,
        index: int | None,
        purpose: Purpose,
        on_device: bool,
    ) -> Tensor:
        """Lends a view of one table's part of a home, or of the whole home if `index` is None."""
        self.open()
        parts = parts_for(optimizer, name)(self.slots.layout.at_home)
        part = Tensor.detach if index is None else functools.partial(parts.view, table=index)
        return self.home(optimizer, name).lend(purpose, on_device, part)

    def made_live(self, watched: Tensor) -> Tensor:
        """Exchanges a watched view for a live one, after `open`.

        Other tensors are returned as is.
        """
        for home in self._every_home():
            if (span := home.span_of(watched)) is not None:
                return home.lend("live", watched.is_cuda, operator.itemgetter(span)).view_as(
                    watched
                )
        return watched
