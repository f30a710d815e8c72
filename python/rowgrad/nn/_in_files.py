"""What a TableBatchedEmbedding with a path does differently."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from .. import _torch_private
from .._errors import ArgumentError
from .._interrupts import Lock
from .._kernels import Batch, require_dtype
from .._layout import Layout
from .._on_disk import _files, _stored_state
from .._on_disk._folder import Folder, describe
from .._optim import _table_groups
from .._optim._optimizer import Group, Optimizer

if TYPE_CHECKING:
    from ._table_batched import TableBatchedEmbedding


def require_storable(layout: Layout, device: torch.device | str | None) -> None:
    found = torch.get_default_device() if device is None else torch.device(device)
    if found.type != "cpu":
        raise ArgumentError(f"{layout.label}: the device is {found}, but a path needs the CPU")
    for table in layout.tables:
        if table.mapping is not None:
            raise ArgumentError(
                f"table '{table.name}' is keyed or cached, so it cannot have a path"
            )


class InFiles:
    """A module's link to its folder, which is closed when the module or the program ends."""

    def __init__(
        self, module: "TableBatchedEmbedding", path: str | os.PathLike[str], recover: bool
    ) -> None:
        """Takes a module that was built on the meta device, to check its arguments."""
        require_dtype(dtype := module.weight.dtype)
        self.folder = folder = Folder(path, module._layout, dtype, recover)
        try:
            self._move_in(module)
            given = _settings_of(module.optimizer)
            _resume(module.optimizer, folder.manifest["settings"])
        except BaseException:
            with contextlib.suppress(Exception):
                if folder.was_closed:
                    folder.close()
                else:  # it must still need `recover` the next time
                    folder.give_up()
            raise
        self._settings = _Settings(module.optimizer, given)
        self._close = weakref.finalize(self, _close, folder, self._settings, module._owner.lock)
        module.register_load_state_dict_pre_hook(_load_in_chunks)  # type: ignore[no-untyped-call]

    def _move_in(self, module: "TableBatchedEmbedding") -> None:
        folder, optimizer = self.folder, module.optimizer
        with folder.drafting():
            if is_new := "weight" not in folder.files:
                rows = folder.draft("weight", module.weight.shape)
            else:
                rows = folder.files["weight"].tensor()
            module._parameters["weight"] = torch.nn.Parameter(rows)
            module._parameters["gradient_norm"] = module._new_norm()
            module._connect()
            if is_new:
                module.reset_parameters()
                folder.commit()
        module._owner.tables.folder = folder
        if optimizer is not None:
            optimizer.state.clear()
            module._buffers.update(
                _stored_state.take(optimizer, module.weight, folder, optimizer._kind)
            )
            module._connect()

    def __reduce__(self) -> NoReturn:
        raise ArgumentError(
            f"a module whose tables are in '{self.folder.path}' cannot be copied or pickled; use "
            "its state_dict(), or close it and copy the folder"
        )

    def require_no_change(self, weight: Tensor, convert: Callable[[Tensor], Tensor]) -> None:
        """Refuses `to`, `half` and the like if their function would change a tensor."""
        probe = weight.new_empty(1)
        if convert(probe) is not probe or probe.is_shared():  # type: ignore[no-untyped-call]
            raise ArgumentError(
                f"the tables in '{self.folder.path}' cannot be moved, cast or put in shared "
                "memory; load their state_dict() into another module"
            )

    @_torch_private.outside_graphs
    def prefetch(self, module: "TableBatchedEmbedding", batch: Batch) -> None:
        trains = module.training and module.weight.requires_grad
        self.folder.prefetch(module._owner.tables, module.weight, batch, trains)

    def flush(self, module: "TableBatchedEmbedding") -> None:
        with module._owner.lock:
            self._require_in_place(module)
            self.folder.flush(**self._settings.changes())

    def close(self, module: "TableBatchedEmbedding") -> None:
        """Closes the folder, even if it must raise for values that never reached the files."""
        try:
            if self.folder.is_open:
                self._require_in_place(module)
        finally:
            self._close()

    def _require_in_place(self, module: "TableBatchedEmbedding") -> None:
        weight, stepper = module._parameters.get("weight"), self.folder.stepper()
        if weight is None:  # a parametrization has moved the Parameter, and computes `weight`
            weight = module.weight if (moved := module._owner.weight()) is None else moved
        held = {} if stepper is None else stepper.state.get(weight) or {}
        self.folder.require_in_place(weight, *module._state().values(), *held.values())

    @contextlib.contextmanager
    def growing(self, module: "TableBatchedEmbedding", larger: Layout) -> Iterator[Tensor]:
        """Yields the larger weight as a draft. Its state is drafted too, until `commit_growth`."""
        folder, weight = self.folder, module.weight
        folder.require_in_place(weight)
        if (optimizer := module._owner.optimizer()) is not None:
            _stored_state.take_stored(optimizer)
        if folder.manifest["optimizer"] and (optimizer is None or not optimizer.state.get(weight)):
            raise ArgumentError(
                f"'{folder.path}' holds the state of {folder.manifest['optimizer']['name']}, which "
                "must grow too; give the module's parameters to that optimizer first"
            )
        with folder.drafting():
            yield folder.draft("weight", (larger.weights.size,))

    def commit_growth(self, larger: Layout) -> None:
        self.folder.commit(tables=describe(larger))


class _Settings:
    """The seed and rates of the module's own optimizer, which the manifest keeps."""

    def __init__(self, optimizer: Optimizer | None, given: dict[str, float]) -> None:
        self.optimizer, self.given = optimizer, given

    def changes(self) -> dict[str, Any]:
        if self.optimizer is None:
            return {}
        latest = _settings_of(self.optimizer)
        for name, (group, key) in _places(self.optimizer).items():
            if key == "lr" and "initial_lr" in group:  # a scheduler's
                latest[f"initial_{name}"] = float(group["initial_lr"])
        return {"settings": {"given": self.given, "latest": latest}}


def _close(folder: Folder, settings: _Settings, lock: Lock) -> None:
    with lock:  # another thread may be in a step
        folder.close(**settings.changes())


def _places(optimizer: Optimizer | None) -> dict[str, tuple[Group, str]]:
    """Maps each setting's name in the manifest to its group, and to its name in that group."""
    if optimizer is None:
        return {}
    groups = optimizer.param_groups
    places = {f"lr:{name}": (it, "lr") for name, it in _table_groups.by_name(groups).items()}
    return {"seed": (groups[0], "seed"), "lr": (groups[0], "lr"), **places}


def _settings_of(optimizer: Optimizer | None) -> dict[str, float]:
    return {
        name: (int if key == "seed" else float)(group[key])
        for name, (group, key) in _places(optimizer).items()
    }


def _resume(optimizer: Optimizer | None, stored: dict[str, dict[str, float]]) -> None:
    """Gives each setting its latest saved value, unless the constructor is now given another."""
    given, latest = _settings_of(optimizer), stored.get("latest", {})
    for name, (group, key) in _places(optimizer).items():
        if name in latest and stored.get("given", {}).get(name) == given[name]:
            _table_groups.assign(group, key, latest[name])
            # Or a new scheduler would take the rate that has decayed for its base.
            if (initial := latest.get(f"initial_{name}")) is not None:
                is_tensor = isinstance(group[key], Tensor)
                group["initial_lr"] = torch.full_like(group[key], initial) if is_tensor else initial


def _load_in_chunks(
    module: "TableBatchedEmbedding",
    state_dict: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    *_: Any,
) -> None:
    """Loads into the files a chunk at a time. Torch is left to copy each tensor to itself."""
    assert module._files is not None
    folder, own = module._files.folder, {"weight": module.weight.detach(), **module._state()}
    folder.require_in_place(*own.values())
    if metadata.get("assign_to_params_buffers"):
        raise ArgumentError(f"with assign=True the tables would leave '{folder.path}'")
    fitting = {}
    for name, tensor in own.items():
        saved = state_dict.get(prefix + name)
        if isinstance(saved, Tensor) and saved.shape == tensor.shape and not saved.is_meta:
            fitting[name] = saved
    with folder.rewriting(fitting):
        for name, saved in fitting.items():
            _files.copy(own[name], saved)
            state_dict[prefix + name] = own[name]
