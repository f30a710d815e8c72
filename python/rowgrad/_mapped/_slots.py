"""The map of a module's keyed and cached tables, and the calls on it."""

import copy
import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .. import _core
from .._devices import allocate_zeros, is_capturing, keep_for_graphs
from .._errors import ArgumentError, CapacityError
from .._gradient._owner import Owner
from .._kernels import Batch, Places, Tables
from .._layout import Layout, TableSpec
from .._optim import _optimizer_state
from ._copies import Origin, note_training
from ._in_use import Call, RowsInUse
from ._room import Room, doubled, enlarged_for, may_outgrow_cache
from ._slot_states import SlotStates

if TYPE_CHECKING:
    from .._cached._homes import Homes
    from .._optim._optimizer_base import OptimizerBase

_PICKLED = ("layout", "map", "homes", "grows_caches", "room")


class Counts(NamedTuple):
    """A table's statistics, with the fields of the C++ library's MapCounts."""

    clock: int
    size: int
    hits: int
    misses: int
    insertions: int
    evictions: int
    write_backs: int
    candidates: int
    forgotten: int


class MapContents(NamedTuple):
    """One table's part of a map, on the CPU.

    Each matrix has three rows: the keys, their last uses and their numbers of lookups.
    """

    rows: Tensor  # column k has the table's row k + 1
    candidates: Tensor
    counts: Counts


def new_map(layout: Layout, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return allocate_zeros([layout.map_bytes], torch.uint8, device)


def maps_of(tables: Tables, place: Tensor) -> _core.Maps:
    """Returns the calls that read and write a map, which depend on no dtype or optimizer."""
    return _core.Maps(tables.kernels(place, torch.float32))


class Slots:
    """The map of one module's keyed and cached tables, with all that must follow it.

    The module holds it, and so does the weight's Owner, whose lock guards it.
    """

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout, self.map = layout, new_map(layout, device)
        self.homes: Homes | None = None  # of the cached tables
        self.grows_caches = False
        self.room = Room(layout)
        self._start()

    def _start(self) -> None:
        self._owner: Callable[[], Owner | None] = lambda: None
        self.states = SlotStates()
        self.has_old_accumulator = self._is_captured = False
        self.origin: Origin | None = None  # of keyed tables that were copied or loaded
        self.begin_era()

    def begin_era(self) -> None:
        """Notes that the slots now mean other keys, so that earlier lookups cannot be used."""
        self.era, self.in_use = object(), RowsInUse()
        self.room.reset_free_bound()
        self._drop_origin()
        self.lose_track()

    def lose_track(self) -> None:
        """Notes that rows have changed without a stamp, so that `changes` must report every key."""
        self.history = os.urandom(16)

    def __getstate__(self) -> dict[str, Any]:
        self.require_own_rows()
        return {name: vars(self)[name] for name in _PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()
        self.origin = Origin(None) if self.layout.keyed else None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Slots":
        twin = memo[id(self)] = Slots.__new__(Slots)
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin.origin = Origin(self.in_use) if self.layout.keyed else None
        return twin

    def require_own_rows(self) -> None:
        if self.origin is not None:
            self.origin.require_own_rows(self.layout, self.owner.weight())

    def _drop_origin(self) -> None:
        if self.origin is not None and (weight := self.owner.weight()) is not None:
            self.origin.pause(weight)
        self.origin = None

    # What it belongs to

    def attach(self, owner: Owner) -> None:
        self._owner, owner.slots, owner.tables.map = weakref.ref(owner), self, self.map
        if self.homes is not None:
            self.homes.attach(self)

    @property
    def owner(self) -> Owner:
        owner = self._owner()
        assert owner is not None
        return owner

    def follow(self, move: Callable[[Tensor], Tensor]) -> None:
        """Moves the map with its module.

        `move` might cast it too, so it is only tried on a probe.
        """
        probe = move(self.map.new_zeros(1))
        if self.map.is_meta or probe.is_meta:
            self.map = new_map(self.layout, probe.device)
            self.begin_era()
        elif probe.device != self.map.device:
            self.map, self._is_captured = self.map.to(probe.device), False
            self.room.reset_free_bound()
            for call in self.in_use.all():
                ids, offsets = (each.to(probe.device) for each in call.keys[:2])
                call.keys = call.keys._replace(ids=ids, offsets=offsets)
        if probe.is_cpu and probe.is_shared():  # type: ignore[no-untyped-call]
            self.map.share_memory_()  # type: ignore[no-untyped-call]

    def take_map(self, layout: Layout, map: Tensor) -> None:
        """Replaces the map, in place if it fits, since a captured graph may point to it."""
        is_in_place = layout.spelling == self.layout.spelling and map.device == self.map.device
        self.map = self.map.copy_(map) if is_in_place else map
        self._is_captured &= is_in_place
        self.layout, self.owner.tables.map = layout, self.map
        self.room.reset_free_bound()

    def clear(self) -> None:
        """Removes every key, and the gradient that was meant for them."""
        with self.owner.lock:
            self.owner.use_up()
            self.map.zero_()
            self.states.waiting.clear()
            self.states.note_turnover(self.owner)
            self.begin_era()

    # The optimizer's state

    def optimizer(self) -> "OptimizerBase | None":
        """Returns the optimizer whose state the map moves or resets along with the rows."""
        return self.states.served(self.owner)

    def places(self) -> tuple[Places, str]:
        """Returns where the rows and their state lie, and the kind of optimizer that it is for."""
        return self.places_of(self.optimizer())

    def places_of(self, optimizer: "OptimizerBase | None") -> tuple[Places, str]:
        weight, kind = self.owner.weight(), "sgd"
        places, names = Places(self.map, weight), tuple[str, ...]()
        if optimizer is not None and (state := optimizer.state.get(weight)):
            names = optimizer._names_of(kind := _optimizer_state.kind_with(optimizer, state))
            places = Places(self.map, weight, [state[name] for name in names])
        return places if self.homes is None else self.homes.complete(places, optimizer, names), kind

    def before_step(self, optimizer: "OptimizerBase") -> None:
        self.states.require_loaded(self.owner)
        self.states.require_current(optimizer, self.owner)
        if self.homes is not None:
            self.homes.before_step(optimizer)
        if len(optimizer._state_names) > 0:
            self.states.trust(optimizer)

    def meet_dense_gradient(self, gradient: Tensor, calls: list[Call]) -> None:
        """Looks for rows that have a gradient from elsewhere than these calls, as from a penalty.

        Nothing keeps such rows from being evicted, so a table that evicts refuses them.
        """
        if calls and gradient.is_cuda and is_capturing():
            return
        flat = gradient.to_dense().contiguous()
        for index, table in enumerate(self.layout.tables):
            if table.mapping is None:
                continue
            rows = self.layout.weights.view(flat, index).any(1).nonzero()[:, 0].cpu()
            met = [call.of_table(self.layout, index, call.slots) for call in calls]
            if not torch.isin(rows, torch.cat([rows[:0], *met])).all():
                if not table.grows:
                    raise ArgumentError(
                        f"table '{table.name}' evicts, so its gradient can come only from lookups; "
                        "leave the weight out of the penalty, and use the optimizer's weight_decay"
                    )
                self.lose_track()

    # Reading. These wait for a GPU.

    def _wait_for_prefetch(self) -> None:
        if self.homes is not None:
            self.homes.prefetches.wait()

    def counts(self, index: int) -> Counts:
        if self.map.is_meta:
            return Counts(*[0] * len(Counts._fields))
        with self.owner.lock:
            self._wait_for_prefetch()
            return Counts(*maps_of(self.owner.tables, self.map).counts(self.map, index))

    def read(self, index: int) -> MapContents:
        if self.map.is_meta:
            nothing = torch.empty(3, 0, dtype=torch.int64, device="cpu")
            return MapContents(nothing, nothing, self.counts(index))
        with self.owner.lock:
            self._wait_for_prefetch()
            rows, candidates, counts = maps_of(self.owner.tables, self.map).read(self.map, index)
        return MapContents(rows, candidates, Counts(*counts))

    def find(self, index: int, keys: Tensor) -> Tensor:
        """Returns the slot of each key in one keyed table, or 0 for a key that has none."""
        tables = torch.arange(len(self.layout.tables) + 1, device=keys.device)
        with self.owner.lock:
            self.require_own_rows()
            batch = Batch(keys, (tables > index) * len(keys))
            return self._call(self.owner.by_table, batch, False, 0, False)

    # Mapping

    def map_keys(self, batch: Batch, trains: bool, is_kept: bool = True) -> Call:
        """Turns a batch's keys into slots. With `is_kept`, the rows stay while the result lives."""
        owner = self.owner
        with owner.lock:
            self.require_own_rows()
            if trains:
                self.states.require_loaded(self.owner)
            slots = self._map_with_room(batch, trains)
            if is_kept:  # a caller may refill its buffers
                sizes = None if batch.sizes is None else tuple(batch.sizes)
                starts = None if batch.starts is None else tuple(batch.starts)
                batch = Batch(batch.ids.clone(), batch.offsets.clone(), None, None, sizes, starts)
            is_stamped = trains or not self.layout.keyed
            call = Call(slots, batch, self.in_use.calls if is_stamped else 0, trains, self.era)
            if is_kept:
                self.in_use.add(call)
            return call

    def renew(self, call: Call) -> None:
        """Stamps a call's rows as just used, without counting its lookups again."""
        self._call(self.owner.tables, call.keys, True, 0, True)
        call.number, call.trains = self.in_use.calls, True

    def _call(self, tables: Tables, batch: Batch, trains: bool, held: int, renews: bool) -> Tensor:
        if self.homes is not None:
            self._wait_for_prefetch()
            self.homes.before_use(self.optimizer())
        ticks = trains or self.layout.has_cached
        places, kind = self.places() if ticks else (Places(self.map, self.owner.weight()), "sgd")
        maps = _core.Maps(tables.kernels(places.weight, places.weight.dtype, kind))
        if trains:
            self._drop_origin()  # its own steps will write the weight
            note_training(self.layout)
        self.in_use.calls += ticks  # first, in case Ctrl-C comes between
        try:
            return _core.Maps.map_keys(maps, batch, places, trains, held, renews)
        except Exception:
            self.in_use.calls -= ticks
            raise

    def _map_with_room(self, batch: Batch, trains: bool) -> Tensor:
        """Maps the keys, and grows a table and tries again for as long as they do not fit."""
        if not (trains or self.layout.has_cached):
            if self.map.is_cuda and is_capturing():
                self._note_capture()
            return self._call(self.owner.tables, batch, False, 0, False)
        self.in_use.release_finished(self.owner)
        most_ids = self.room.most_ids
        if trains and batch.ids.numel() > most_ids:
            most_ids = doubled(1, batch.ids.numel())
            if self._grow(self.room.with_candidates(self.layout, most_ids)):
                self.room.most_ids = most_ids
        while True:
            held = 0
            if self.layout.evicts:
                self.renew_strays()
                held = self.in_use.held()
                self.states.note_turnover(self.owner)
            try:
                slots = self._map_once(batch, trains, held)
            except CapacityError as error:
                if not self._relieves(error, held):
                    raise
            else:
                self.room.most_ids = most_ids
                return slots

    def renew_strays(self) -> None:
        for call in self.in_use.strays():
            self.renew(call)

    def _map_once(self, batch: Batch, trains: bool, held: int) -> Tensor:
        """Maps the keys, and waits for a GPU only if a table that would grow could be full."""
        tables, count = self.owner.tables, batch.ids.numel()
        if self.map.is_cpu:
            return self._call(tables, batch, trains, held, False)
        if is_capturing():
            self._note_capture()
            return self._call(tables, batch, trains, held, False)
        if self._is_captured:  # a replay takes slots unseen
            self.room.reset_free_bound()
        waits = trains and self.room.may_run_out(self.layout, count)
        if not (
            waits or (self.grows_caches and may_outgrow_cache(self.layout, self.in_use, count))
        ):
            return self._call(tables, batch, trains, held, False)
        tables.status.read()  # a device keeps only its first fault
        slots = self._call(tables, batch, trains, held, False)
        if (error := tables.status.take_new(CapacityError)) is not None:
            self.in_use.calls -= 1
            raise error
        self.room.measure_free(self.layout, self.counts)
        return slots

    def _note_capture(self) -> None:
        keep_for_graphs(self.map)
        self._is_captured = True

    # Growth

    def _relieves(self, error: CapacityError, held: int) -> bool:
        """Tries to make room. Returns whether the call is worth repeating, or adds to the error."""
        if (tables := enlarged_for(self.layout, error, self.grows_caches)) is not None:
            return self._grow(tables)
        if held and self.in_use.has_graphs() and self.in_use.frees_garbage():
            return True
        if held:
            error.args = (
                f"{error}. That includes the rows of {held} earlier lookup{'s' * (held > 1)} "
                "whose backward pass or step is still to come",
            )
        return False

    def _grow(self, tables: list[TableSpec]) -> bool:
        from ..nn._grow import grow_mapped  # which imports the modules

        pairs = zip(tables, self.layout.tables, strict=True)
        if all((new.rows, new.candidates) == (old.rows, old.candidates) for new, old in pairs):
            return False
        if self._is_captured or (self.map.is_cuda and is_capturing()):
            raise CapacityError(
                f"{self.layout.label}: a table needs more room, but a captured graph points into "
                "it; call rowgrad.nn.grow, run the largest batch once, and capture again"
            )
        grow_mapped(self.owner, self.layout.replace(tables=tables))
        return True

    def map_for(self, larger: Layout) -> Tensor:
        """Returns a copy of the map for a larger layout, in which every key keeps its slot."""
        map = new_map(larger, self.map.device)
        if not map.is_meta:
            maps = maps_of(Tables(larger), map)
            for index, table in enumerate(larger.tables):
                if table.mapping is not None:
                    maps.write(map, index, *self.read(index))
        return map
