"""From FBGEMM's arguments and environment variables to layouts."""

import os
import warnings
import zlib
from collections.abc import Sequence
from enum import Enum
from types import SimpleNamespace

import torch

from .. import _core
from .._devices import backend_for
from .._errors import ArgumentError
from .._layout import FeatureSpec, Layout, TableSpec
from ._enums import (
    BoundsCheckMode,
    ComputeDevice,
    EmbeddingLocation,
    PoolingMode,
    SparseType,
    pick,
)

Spec = tuple[int, int, Enum, Enum]  # rows, width, EmbeddingLocation, ComputeDevice
Options = SimpleNamespace  # every argument of FBGEMM's module, by its name

DTYPES = {
    SparseType.FP32: torch.float32,
    SparseType.FP16: torch.float16,
    SparseType.BF16: torch.bfloat16,
}
_BAD_IDS = {"WARNING": "warn", "IGNORE": "skip"}
_LACKING = (
    "gather_uvm_cache_stats",
    "ensemble_mode",
    "emainplace_mode",
    "counter_based_regularization",
    "cowclip_regularization",
    "uvm_non_rowwise_momentum",
    "stats_reporter_config",
    "global_weight_decay",
    "tbe_input_multiplexer_config",
    "enable_raw_embedding_streaming",
)
_HIP_GATE = "FBGEMM_TBE_ROCM_HIP_BACKWARD_KERNEL"
_BOUNDS_MODE = "FBGEMM_TBE_BOUNDS_CHECK_MODE"


def refuse(**options: object) -> None:
    """Raises an error that names the first of these options that is set."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise ArgumentError(f"{name} is set, but rowgrad does not support it")


def extra_flags(options: Options) -> dict[str, object]:
    config = options.extra_optimizer_config
    return {} if config is None else {**vars(config)}


def refuse_lacking(options: Options) -> None:
    extra = extra_flags(options)
    extra.pop("use_rowwise_bias_correction", None)
    refuse(
        preallocated_host_buffers=options.preallocated_host_buffers or None,
        **{name: getattr(options, name) for name in _LACKING},
        **{f"extra_optimizer_config.{k}": v for k, v in extra.items()},
    )
    for name, precision in (options.optimizer_state_dtypes or {}).items():
        pick(f"optimizer_state_dtypes['{name}']", precision, [SparseType.FP32])


def dtype_of(what: str, precision: object) -> torch.dtype:
    return DTYPES[pick(what, precision, DTYPES)]


def precisions_like(precision: object) -> type[Enum]:
    """Returns the caller's own enum, with whose members it may compare a module's precision."""
    return type(precision) if isinstance(precision, Enum) else SparseType


def precision_of(dtype: torch.dtype, precisions: type[Enum]) -> Enum:
    return next(precisions[member.name] for member in DTYPES if DTYPES[member] is dtype)


def locations_in(specs: Sequence[Spec]) -> list[EmbeddingLocation]:
    computed_on = {
        EmbeddingLocation.HOST: ComputeDevice.CPU,
        EmbeddingLocation.DEVICE: ComputeDevice.CUDA,
        EmbeddingLocation.MANAGED: ComputeDevice.CUDA,
        EmbeddingLocation.MANAGED_CACHING: ComputeDevice.CUDA,
    }
    found = []
    for index, (_, _, given, device) in enumerate(specs):
        what = f"embedding_specs[{index}]"
        found.append(location := pick(f"the location in {what}", given, computed_on))
        pick(f"the compute device for {location.name} in {what}", device, [computed_on[location]])
    return found


def common_location(specs: Sequence[Spec]) -> EmbeddingLocation:
    """Returns the location of the module's weight, which is HOST or DEVICE."""
    found = {*locations_in(specs)}
    if others := found - {EmbeddingLocation.HOST}:
        if others != found:
            raise ArgumentError(
                f"embedding_specs mixes HOST and {min(others).name}, but must keep to one device"
            )
        return EmbeddingLocation.DEVICE
    return EmbeddingLocation.HOST


def default_device(location: EmbeddingLocation) -> torch.device:
    if torch.get_default_device().type == "meta":
        return torch.device("meta")
    return torch.device("cpu" if location is EmbeddingLocation.HOST else "cuda")


def bad_ids(given: object) -> str:
    """A bounds_check_mode, as a Layout spells it. As in FBGEMM, the environment wins."""
    what = "bounds_check_mode"
    if text := os.environ.get(_BOUNDS_MODE, "").strip():
        what, given = _BOUNDS_MODE, int(text) if text.isdecimal() else text
    return _BAD_IDS.get(pick(what, given, list(BoundsCheckMode)).name.removeprefix("V2_"), "fail")


def hip_backward() -> bool | None:
    """FBGEMM's gate as a Layout's override. None leaves the choice to the library."""
    text = os.environ.get(_HIP_GATE, "").strip()
    if not text or os.environ.get("ROWGRAD_HIP_BACKWARD"):
        return None
    if not (text.isdecimal() and int(text) == 1):
        return False
    # The library throws if the kernel is forced on and missing. A job that set the variable for
    # FBGEMM's sake should still run, and the results are the same either way.
    if torch.version.hip and torch.cuda.is_available():
        if problem := _core.why_not(backend_for("cuda"), hip_backward=True):
            warnings.warn(f"{_HIP_GATE} has no effect: {problem}", RuntimeWarning, stacklevel=2)
            return None
    return True


def describe(options: Options) -> Layout:
    layout = layout_of(
        [(rows, width) for rows, width, _, _ in options.embedding_specs],
        options.feature_table_map,
        options.pooling_mode,
        options.table_names,
        options.embedding_shard_info,
    )
    return layout.replace(bad_ids=bad_ids(options.bounds_check_mode))


def layout_of(
    specs: Sequence[tuple[int, int]],
    feature_table_map: Sequence[int] | None,
    pooling_mode: object,
    names: Sequence[str] | None = None,
    shards: Sequence[tuple[int, int, int, int]] | None = None,
) -> Layout:
    if not specs:
        raise ArgumentError("embedding_specs is empty")
    mapped = range(len(specs)) if feature_table_map is None else feature_table_map
    feature_tables = [int(table) for table in mapped]
    for what, given in (("table_names", names), ("embedding_shard_info", shards)):
        if given and len(given) != len(specs):
            raise ArgumentError(f"{what} has {len(given)} entries for {len(specs)} tables")
    tables = []
    for index, (rows, width) in enumerate(specs):
        # A name, unlike an index, is the same on every rank that holds a shard of the table.
        name = names[index] if names else str(index)
        identity = zlib.crc32(name.encode()) if names else index
        _, _, row, column = shards[index] if shards else (0, 0, 0, 0)
        table = TableSpec(name, int(rows), int(width), table_id=identity)
        tables.append(table._replace(first_row=int(row), first_column=int(column)))
    if not feature_tables or not all(0 <= table < len(specs) for table in feature_tables):
        raise ArgumentError(
            f"feature_table_map is {feature_tables}, but the tables are 0 to {len(specs) - 1}"
        )
    pooling = pick("pooling_mode", pooling_mode, list(PoolingMode)).name.lower()
    if pooling == "none" and len(widths := {table.width for table in tables}) > 1:
        raise ArgumentError(f"PoolingMode.NONE needs one width, but there are {sorted(widths)}")
    features = [FeatureSpec(table, pooling) for table in feature_tables]
    return Layout(tables, features, hip_backward=hip_backward())
