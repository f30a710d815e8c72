"""A keyed table's entry in a state dict, whose format docs/sharding-keyed.md gives.

Each shard has a name of its own, so no rank needs to know another's size, and saving needs no
exchange. A shard holds one range of a hash, so loading needs only the shards that overlap it.
"""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import Metadata

from .._errors import ArgumentError
from .._layout import TableSpec
from .._mapped._by_key import require_entry
from .._mapped._slots import Counts
from .._optim._optimizer_state import State
from ..nn import TableBatchedEmbedding
from ..nn._flat_tables import FlatTables
from ..nn._keyed_contents import export_table, import_tables
from ._key_dist import overlapping, shard_of

_FORMAT = 1
_SHARD = re.compile(r"(\d+)of(\d+)")
_OF_EACH_KEY = ("keys", "weight", "last_used", "lookups")  # and each state

Entry = dict[str, Any]


class ShardId(NamedTuple):
    """Names one of a table's shards, by its number and by how many there are."""

    number: int
    shards: int

    @property
    def name(self) -> str:
        return f"{self.number}of{self.shards}"

    def sources(self, shards: int) -> list["ShardId"]:
        """Lists the shards that have this one's keys if the table was saved in `shards` shards."""
        return [ShardId(number, shards) for number in overlapping(*self, shards)]


def bare_entry(shards: int) -> Entry:
    """Returns the entry of a rank that has no shard of the table."""
    numbers = {"keyed_format": _FORMAT, "shards": shards}
    return {name: torch.tensor(each, device="cpu") for name, each in numbers.items()}


def entry_of(module: FlatTables, name: str, shard: ShardId) -> Entry:
    contents = export_table(module, module._layout.index_of(name))
    return bare_entry(shard.shards) | {
        shard.name: contents | {"step": module._state()["step"].clone()}
    }


def load(module: FlatTables, entries: Mapping[str, tuple[Any, ShardId]]) -> dict[str, list[str]]:
    """Loads a shard of each table from that table's entry. It changes all of them or none.

    Returns for each table the optimizer's state that the entry lacks.
    """
    tables, steps, lacking = {}, [], {}
    for name, (entry, shard) in entries.items():
        index, parts = module._layout.index_of(name), _sources_in(name, entry, shard)
        wanted = module._state_names()
        lacking[name] = [each for each in wanted if any(each not in p for p in parts.values())]
        found = [each for each in wanted if each not in lacking[name]]
        listed = [*_OF_EACH_KEY, *(each for each in found if each != "step")]
        tables[index] = _joined(name, parts, listed, shard)
        _require_room(module._layout.tables[index], len(tables[index]["keys"]), shard)
        steps += [int(part["step"]) for part in parts.values() if "step" in found]
    import_tables(module, tables)
    if steps:
        module._state()["step"].fill_(max(steps))
    return lacking


def _sources_in(name: str, entry: Any, shard: ShardId) -> dict[ShardId, State]:
    if not _is_entry(entry) or int(entry["keyed_format"]) != _FORMAT:
        raise ArgumentError(
            f"table '{name}': the checkpoint's entry is no keyed table's in format {_FORMAT}"
        )
    if (shards := int(entry["shards"])) < 1:
        raise ArgumentError(f"table '{name}': the checkpoint says that it has {shards} shards")
    sources = shard.sources(shards)
    if absent := [each.name for each in sources if each.name not in entry]:
        raise ArgumentError(
            f"table '{name}': the keys of shard {shard.name} were saved in {', '.join(absent)}, "
            "which this state dict lacks; load with rowgrad.torchrec.LoadPlanner, or join the "
            "ranks' entries with |"
        )
    return {each: entry[each.name] for each in sources}


def _is_entry(value: Any) -> bool:
    return isinstance(value, dict) and {"keyed_format", "shards"} <= value.keys()


def _joined(
    name: str, parts: Mapping[ShardId, State], listed: Sequence[str], shard: ShardId
) -> State:
    """Gathers the keys of `shard` from the saved shards, with their `listed` values."""
    taken = [_taken_from(name, source, part, listed, shard) for source, part in parts.items()]
    if len(seeds := {int(kept["seed"]) for kept in taken}) > 1:
        raise ArgumentError(f"table '{name}': the checkpoint's shards have the seeds {seeds}")
    contents = {field: torch.cat([kept[field] for kept in taken]) for field in listed}
    contents["candidates"] = torch.cat([kept["candidates"] for kept in taken], dim=1)
    counts = torch.stack([kept["counts"] for kept in taken])
    total = Counts(*counts.sum(0).tolist())._replace(
        clock=int(counts[:, 0].max()),
        size=len(contents["keys"]),
        candidates=contents["candidates"].shape[1],
    )
    contents["counts"] = torch.tensor(total, device="cpu")
    contents["most_ids"] = torch.stack([kept["most_ids"] for kept in taken]).max()
    return contents | {"seed": taken[0]["seed"]}


def _taken_from(
    name: str, source: ShardId, part: State, listed: Sequence[str], shard: ShardId
) -> State:
    """What one saved shard gives to `shard`."""

    def checked(field: str, *shape: int | None) -> Tensor:
        value = part.get(field)
        is_float = field in listed and field not in ("keys", "last_used", "lookups")
        if is_float and isinstance(value, Tensor):  # the import judges the width
            shape += value.shape[1:]
        return require_entry(f"{name}.{source.name}.{field}", value, shape, is_float).cpu()

    def is_for_shard(keys: Tensor) -> Tensor:
        if len(strays := keys[shard_of(keys, source.shards) != source.number]):
            raise ArgumentError(
                f"table '{name}': the checkpoint's shard {source.name} has the key "
                f"{int(strays[0])}, which belongs to another"
            )
        return shard_of(keys, shard.shards) == shard.number

    keys, candidates = checked("keys", None), checked("candidates", 3, None)
    is_own = is_for_shard(keys)
    kept = {field: checked(field, len(keys))[is_own] for field in listed}
    kept["candidates"] = candidates[:, is_for_shard(candidates[0])]
    kept["counts"] = checked("counts", len(Counts._fields)).clone()
    if source.number * shard.shards // source.shards != shard.number:
        # Only one shard inherits the counts after the clock, so their sum over the ranks holds.
        kept["counts"][1:] = 0
    return kept | {field: checked(field) for field in ("seed", "most_ids")}


def _require_room(table: TableSpec, keys: int, shard: ShardId) -> None:
    """Refuses too many keys. A hash divides them unevenly, so a full table may not fit again."""
    if keys >= table.rows and not table.grows:
        raise ArgumentError(
            f"table '{table.name}': the checkpoint has {keys} keys for shard {shard.name}, whose "
            f"capacity is {table.rows - 1}; it would hold them if the table's were "
            f"{keys * shard.shards}"
        )


def load_keyed_tables(module: TableBatchedEmbedding, entries: Mapping[str, Any]) -> None:
    """Loads the keyed tables of a sharded checkpoint into an unsharded module, as for serving.

    It warns if the checkpoint lacks state that the module's own optimizer has.

    Args:
        module: The module to load into.
        entries: Maps the name of each :class:`rowgrad.nn.KeyedTable` to the saved table's
            ``_extra_state``, which must have all its shards.

    Raises:
        ArgumentError: A shard is missing, or the keys do not fit. Nothing has changed.
    """
    for name in entries:
        module._keyed_table(name)
    lacking = load(module, {name: (entry, ShardId(0, 1)) for name, entry in entries.items()})
    for name, states in lacking.items():
        if states:
            warnings.warn(f"table '{name}': the checkpoint lacks the state {states}", stacklevel=2)


class LoadPlanner(DefaultLoadPlanner):
    """The planner with which ``torch.distributed.checkpoint`` loads sharded keyed tables.

    Only the checkpoint knows how many keys each shard has, so this makes room for them first. The
    number of ranks may differ from that of the saved run. Pass the state dict to
    ``load_state_dict`` afterwards. In all else it is torch's ``DefaultLoadPlanner`` with
    ``flatten_sharded_tensors=False``.

    Args:
        allow_partial_load: Allows entries that the checkpoint lacks, as torch's planner does.
    """

    def __init__(self, *, allow_partial_load: bool = False) -> None:
        super().__init__(flatten_sharded_tensors=False, allow_partial_load=allow_partial_load)

    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        metadata: Metadata | None = None,
        is_coordinator: bool = False,
    ) -> None:
        """Makes room in ``state_dict`` for the saved shards that have this rank's keys.

        ``torch.distributed.checkpoint.load`` calls this.
        """
        saved: dict[str, Any] = {} if metadata is None else metadata.state_dict_metadata
        matches = (re.fullmatch(rf"(.*)\.{_SHARD.pattern}\.keys", path) for path in saved)
        shards = {match[1]: int(match[3]) for match in matches if match}
        for path, entry in [*_entries_in(state_dict)]:
            if path in shards:
                self._make_room(entry, path, shards[path], saved)
        super().set_up_planner(state_dict, metadata, is_coordinator)

    def _make_room(self, entry: Entry, path: str, shards: int, saved: Mapping[str, Any]) -> None:
        """Replaces the rank's own shard by empty tensors for those that have its keys."""
        matches = [match for match in map(_SHARD.fullmatch, entry) if match]
        own = {ShardId(int(match[1]), int(match[2])): entry.pop(match[0]) for match in matches}
        for shard, contents in own.items():
            for source in shard.sources(shards):
                room = entry[source.name] = {}
                for field, tensor in contents.items():
                    if (found := saved.get(f"{path}.{source.name}.{field}")) is not None:
                        dtype = found.properties.dtype
                        room[field] = torch.empty(found.size, dtype=dtype, device="cpu")
                    elif not self.allow_partial_load:
                        room[field] = tensor  # for torch to report


def _entries_in(value: Any, *path: str) -> Iterator[tuple[str, Entry]]:
    """Yields each keyed table's entry in a nested state dict, with its name in a checkpoint."""
    if _is_entry(value):
        yield ".".join(path), value
    elif isinstance(value, Mapping | list):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _entries_in(each, *path, str(key))
