"""The folder of a module's tables: its lock, its manifest and its arrays. See docs/files.md."""

import contextlib
import gc
import json
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _core
from .._errors import ArgumentError, Error
from .._interrupts import Uninterrupted
from .._layout import Layout
from ._files import File, closed, file_of

if TYPE_CHECKING:
    from .._kernels import Batch, Tables

FORMAT = 1
_MANIFEST, _NEXT_MANIFEST, _LOCK = "rowgrad.json", "rowgrad.json.new", "rowgrad.lock"
# A file of this form is deleted unless the manifest lists it, so the pattern is narrow enough to
# match no copy that a user makes. It must name every state of every optimizer.
_ARRAY = re.compile(
    r"(weight|step|sum|momentum_buffer|exp_avg|exp_avg_sq|row_counter|clamped_linear)-\d+\.rowgrad"
)
_FIELDS = {"closed": bool, "dtype": str, "tables": list, "generation": int, "arrays": dict}
_FIELDS |= {"optimizer": dict, "settings": dict}

_open: "weakref.WeakValueDictionary[Path, Folder]" = weakref.WeakValueDictionary()


def describe(layout: Layout) -> list[dict[str, Any]]:
    """Returns for the manifest all that decides where a row and its state lie."""
    fields = ("name", "rows", "width", "frozen")
    return [{field: getattr(table, field) for field in fields} for table in layout.tables]


def _in_words(tables: list[dict[str, Any]]) -> str:
    return ", ".join(
        f"{each['name']}={each['rows']}x{each['width']}{' (frozen)' if each['frozen'] else ''}"
        for each in tables
    )


@contextlib.contextmanager
def _as_our_error(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot {action} '{path}': {error.strerror}") from error


class Folder:
    """An open, locked folder.

    Its manifest lists its arrays. New arrays are first drafted as files that nothing lists, and
    then committed by replacing the manifest in one step, so a crash leaves the old or the new.
    """

    def __init__(
        self, path: str | os.PathLike[str], layout: Layout, dtype: torch.dtype, recover: bool
    ) -> None:
        self.path, self.dtype = Path(path).resolve(), dtype
        self.files: dict[str, File] = {}
        self.drafts: dict[str, File] = {}  # those that the next manifest will list
        self.stepper: Callable[[], Any] = lambda: None  # the optimizer that holds the state
        self._half_written: set[str] = set()  # the arrays whose last rewriting was cut short
        self._fetcher: tuple[Tables, _core.Kernels, _core.PageFetcher] | None = None
        self._prefetching: threading.Thread | None = None
        with _as_our_error("open", self.path):
            self._lock = self._take_lock()
            try:
                self._open(layout, recover)
            except BaseException:
                self.give_up()
                raise
        self.is_open, _open[self.path] = True, self

    def _take_lock(self) -> _core.MappedFile:
        self.path.mkdir(parents=True, exist_ok=True)
        names = {each.name for each in self.path.iterdir()} - {_LOCK, _NEXT_MANIFEST, "lost+found"}
        if names and _MANIFEST not in names:
            raise ArgumentError(f"'{self.path}' has '{min(names)}', and no {_MANIFEST}")
        if self.path in _open:
            gc.collect()  # its module may be garbage
        (self.path / _LOCK).touch()
        return _core.MappedFile(str(self.path / _LOCK), 0, False)

    def _open(self, layout: Layout, recover: bool) -> None:
        wanted = {"dtype": str(self.dtype).removeprefix("torch."), "tables": describe(layout)}
        self.manifest = self._read()
        if "weight" in self.manifest.get("arrays", ()):
            self._require_fit(wanted, recover)
        else:  # it is new, or its constructor never finished
            empty: dict[str, Any] = {"generation": 0, "arrays": {}, "optimizer": {}, "settings": {}}
            self.manifest = {"format": FORMAT, "closed": True, **wanted, **empty}
        for name, entry in self.manifest["arrays"].items():
            dtype = self._dtype_of(name)
            self.files[name] = File(self, self.path / entry["file"], entry["shape"], dtype, False)
        self.require_shape("weight", (layout.weights.size,))
        self.was_closed = self.manifest["closed"]
        self._write(closed=False)
        self._remove_unlisted()

    def _read(self) -> dict[str, Any]:
        if not (path := self.path / _MANIFEST).exists():
            return {}
        try:
            found: dict[str, Any] = json.loads(path.read_bytes())
            version = found["format"]
            if version == FORMAT:
                _require_sound(found)
        except (ValueError, KeyError, TypeError) as error:
            raise ArgumentError(f"'{path}' is damaged: {error!r}") from error
        if version != FORMAT:
            raise ArgumentError(
                f"'{path}' has the format {version}, but rowgrad {_core.version} reads only "
                f"{FORMAT}"
            )
        return found

    def _require_fit(self, wanted: dict[str, Any], recover: bool) -> None:
        for key, spell in (("tables", _in_words), ("dtype", str)):
            if self.manifest[key] != wanted[key]:
                raise ArgumentError(
                    f"'{self.path}' holds {spell(self.manifest[key])}, not {spell(wanted[key])}"
                )
        if not (self.manifest["closed"] or recover):
            raise Error(
                f"'{self.path}' was not closed, so its tables may hold part of a step or of a "
                "load; restore a copy, or go on from what is there with recover=True"
            )

    def require_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if name in self.files and (found := self.files[name].shape) != shape:
            raise ArgumentError(f"'{self.path}' is damaged: its {name} is {found}, not {shape}")

    def _dtype_of(self, name: str) -> torch.dtype:
        return {"weight": self.dtype, "step": torch.int64}.get(name, torch.float32)

    def _write(self, **changes: Any) -> None:
        self._replace_manifest(changes)
        self._sync_folder()

    def _replace_manifest(self, changes: dict[str, Any]) -> None:
        """Replaces the manifest in one step. If that fails, the old one is still there."""
        manifest = self.manifest | changes
        with _as_our_error("write", self.path / _MANIFEST):
            try:
                with open(self.path / _NEXT_MANIFEST, "w", encoding="utf-8") as file:
                    json.dump(manifest, file, indent=1)
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(self.path / _NEXT_MANIFEST, self.path / _MANIFEST)
            except OSError:
                (self.path / _NEXT_MANIFEST).unlink(missing_ok=True)
                raise
        self.manifest = manifest

    def _sync_folder(self) -> None:
        _core.sync_folder_of(str(self.path / _MANIFEST))

    def _remove_unlisted(self) -> None:
        listed = {file.path for file in self.files.values()}
        for path in self.path.iterdir():
            if _ARRAY.fullmatch(path.name) and path not in listed:
                with contextlib.suppress(OSError):  # the next opening tries again
                    path.unlink()

    # Adding and replacing arrays

    @contextlib.contextmanager
    def drafting(self) -> Iterator[None]:
        """Encloses `draft` and `commit`. At its end, a draft that was not committed is deleted."""
        self._require_at_its_path()
        if self._lock.is_inherited():
            raise ArgumentError(
                f"only the process that opened '{self.path}' can add to it; take a step, or grow "
                "the tables, before forking"
            )
        try:
            yield
        finally:
            while self.drafts:
                self.drafts.popitem()[1].disconnect()
            self._sync_folder()  # the manifest must last before the files that it replaced go
            self._remove_unlisted()

    def draft(self, name: str, shape: Sequence[int]) -> Tensor:
        """Returns zeros in a new file, which `commit` will make the array of that name."""
        path = self.path / f"{name}-{self.manifest['generation'] + 1}.rowgrad"
        file = self.drafts[name] = File(self, path, shape, self._dtype_of(name), True)
        return file.tensor()

    def commit(self, **changes: Any) -> None:
        """Puts all the drafts in place, or none of them."""
        for file in self.drafts.values():
            file.is_blank = False
            file.native.sync()
        self._sync_folder()
        files = self.files | self.drafts
        arrays = {name: {"file": it.path.name, "shape": it.shape} for name, it in files.items()}
        generation = self.manifest["generation"] + 1
        with Uninterrupted():
            self._replace_manifest({**changes, "generation": generation, "arrays": arrays})
            self.files, self.drafts, self._fetcher = files, {}, None

    @contextlib.contextmanager
    def rewriting(self, names: Iterable[str]) -> Iterator[None]:
        """Encloses a write to whole arrays. If that is cut short, opening will need `recover`."""
        self.require_open()
        written = {*names}
        self._half_written |= written
        yield
        self._half_written -= written

    # Lookups and steps

    def require_open(self) -> None:
        if not self.is_open:
            raise closed(self.path)

    def _require_at_its_path(self) -> None:
        self.require_open()
        if not self._lock.is_at_its_path():
            raise Error(f"'{self.path}' has been deleted or moved while it was open")

    def require_in_place(self, weight: Tensor, *state: Tensor) -> None:
        self.require_open()
        if file_of(weight) is not self.files["weight"]:
            raise self._left("the weight")
        for tensor in state:
            if file_of(tensor) not in self.files.values():
                raise self._left("the optimizer's state")

    def _left(self, what: str) -> ArgumentError:
        return ArgumentError(
            f"{what} has been replaced, and is no longer in '{self.path}'; write it in place"
        )

    def _fetch(self, tables: "Tables", weight: Tensor, batch: "Batch") -> _core.Fetch:
        self.require_in_place(weight)
        if (found := self._fetcher) is None or found[0] is not tables:
            optimizer = self.manifest["optimizer"]
            kernels = tables.kernels(weight, self.dtype, optimizer.get("kind", "sgd"))
            files = [self.files[name].native for name in ("weight", *optimizer.get("state", ()))]
            found = self._fetcher = tables, kernels, _core.PageFetcher(kernels, files)
        return _core.Fetch(found[1], found[2], batch)

    def fetch(self, tables: "Tables", weight: Tensor, batch: "Batch", trains: bool) -> None:
        self._fetch(tables, weight, batch).run(trains)

    def prefetch(self, tables: "Tables", weight: Tensor, batch: "Batch", trains: bool) -> None:
        """Asks for a batch's pages on another thread, since a busy disk makes that wait."""
        self._fetch(tables, weight, batch)  # it raises here if the batch is of the wrong kind
        own = batch._replace(ids=batch.ids.clone(), offsets=batch.offsets.clone())
        fetch = self._fetch(tables, weight, own._replace(sample_weights=None))
        if self._prefetching is not None:
            self._prefetching.join()
        thread = threading.Thread(target=fetch.run, args=(trains,), name="rowgrad prefetch")
        thread.start()
        self._prefetching = thread

    # Ending

    def flush(self, **changes: Any) -> None:
        self._require_at_its_path()
        for file in self.files.values():
            file.native.sync()
        if not self._lock.is_inherited():
            self._write(**changes)

    def close(self, **changes: Any) -> None:
        """Flushes and unlocks the folder. If the flush fails, it stays marked as not closed."""
        if not self.is_open:
            return
        try:
            if not self._lock.is_inherited() and self._lock.is_at_its_path():
                self.flush(**changes, closed=not self._half_written)
        finally:
            self.give_up()

    def give_up(self) -> None:
        """Unlocks the folder without marking it as closed."""
        self.is_open, self._fetcher = False, None
        if _open.get(self.path) is self:
            del _open[self.path]
        for file in self.files.values():
            file.disconnect()
        self._lock.disconnect()


def _require_sound(manifest: dict[str, Any]) -> None:
    for key, kind in _FIELDS.items():
        if not isinstance(manifest[key], kind):
            raise TypeError(f"{key} is {manifest[key]!r}")
    _in_words(manifest["tables"])  # which raises if a table lacks a field
    state = ("step", *manifest["optimizer"]["state"]) if manifest["optimizer"] else ()
    if {*manifest["arrays"]} != ({"weight", *state} if manifest["generation"] else set()):
        raise ValueError(f"the arrays are {[*manifest['arrays']]}")
    for entry in manifest["arrays"].values():
        if not _ARRAY.fullmatch(entry["file"]) or not all(type(n) is int for n in entry["shape"]):
            raise ValueError(entry)
