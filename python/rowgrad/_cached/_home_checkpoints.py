"""The state dicts of cached tables, which are those that plain tables would have."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._gradient._owner import Owner
from .._mapped._by_key import parts_for
from .._optim import _optimizer_state
from .._optim._optimizer_state import State
from ._homes import Homes
from ._mirror import Mirror, plain_parts

if TYPE_CHECKING:
    from .._optim._optimizer_base import OptimizerBase


def saved(homes: Homes, optimizer: "OptimizerBase | None", flats: Mapping[str, Tensor]) -> State:
    """Returns the flat tensors that plain tables would have, given those on the device."""
    homes.open()
    layout, entries = homes.slots.layout, {}
    for name, flat in flats.items():
        home, parts_of = homes.home(optimizer, name), parts_for(optimizer, name)
        entries[name] = home.lend("saved", False, Tensor.detach)
        there, here = parts_of(layout.at_home), parts_of(layout.without_keys)
        home.mirror = Mirror(plain_parts(layout, there, home.host, here, flat))
    return entries


class Loading:
    """The reverse of `saved`. Making one checks the entries, and changes nothing.

    The caller loads `flats`, whose caches hold nothing of use, and then calls `commit`.
    """

    def __init__(
        self,
        homes: Homes,
        optimizer: "OptimizerBase | None",
        entries: Mapping[str, Tensor],
        device: torch.device | str = "cpu",
    ) -> None:
        self._homes, self._optimizer, self._entries = homes, optimizer, entries
        homes.open()
        layout, self.flats = homes.slots.layout, {}
        for name, given in entries.items():
            parts_of = parts_for(optimizer, name)
            there, here = parts_of(layout.at_home), parts_of(layout.without_keys)
            if not isinstance(given, Tensor) or given.shape != (there.size,):
                found = tuple(given.shape) if isinstance(given, Tensor) else type(given).__name__
                raise ArgumentError(
                    f"{layout.label}: the checkpoint's {name} is {found}, not {(there.size,)}"
                )
            place = "meta" if given.is_meta else device
            flat = self.flats[name] = torch.zeros(here.size, dtype=given.dtype, device=place)
            for index in {*range(len(layout.tables))} - {*layout.cached}:
                here.view(flat, index).copy_(there.view(given.detach(), index))
        # Entries that are a home already need no copy from Lent.copy_before_load.
        known = {} if optimizer is None else homes.of_state(optimizer)
        self.in_place = [(v, v) for k, v in entries.items() if k in known and known[k].holds(v)]

    def commit(self) -> None:
        homes, optimizer = self._homes, self._optimizer
        for name, given in self._entries.items():
            is_weight = optimizer is None or name == "weight"
            home = homes.home(None, name) if is_weight else homes.make(optimizer, name)  # type: ignore[arg-type]
            if not (given.is_meta or home.holds(given)):
                home.host.copy_(given.detach())
        homes.accept_state(optimizer)


# An optimizer's state dict


def _homes_of(owner: Owner) -> Homes:
    if owner.homes is None:
        raise ArgumentError(
            f"{owner.layout.label}: this optimizer was copied without the module of its cached "
            "tables; copy the two together"
        )
    return owner.homes


def _flats_in(optimizer: "OptimizerBase", state: State) -> State:
    return {name: state[name] for name in _optimizer_state.known_names(optimizer) if name in state}


def saved_state(owner: Owner, optimizer: "OptimizerBase", state: State) -> State:
    whole = saved(_homes_of(owner), optimizer, _flats_in(optimizer, state))
    return state | {name: optimizer._lent.lend(each) for name, each in whole.items()}


def start_loading(owner: Owner, optimizer: "OptimizerBase", state: State) -> Loading:
    return Loading(_homes_of(owner), optimizer, _flats_in(optimizer, state))
