"""Enums with the names and values of FBGEMM's, so that either kind can be passed."""

from collections.abc import Collection
from enum import Enum, IntEnum
from typing import TypeVar

from .._errors import ArgumentError

_Member = TypeVar("_Member", bound=Enum)


class EmbOptimType(Enum):
    SGD = "sgd"
    EXACT_SGD = "exact_sgd"
    LAMB = "lamb"
    ADAM = "adam"
    EXACT_ADAGRAD = "exact_adagrad"
    EXACT_ROWWISE_ADAGRAD = "exact_row_wise_adagrad"
    LARS_SGD = "lars_sgd"
    PARTIAL_ROWWISE_ADAM = "partial_row_wise_adam"
    PARTIAL_ROWWISE_LAMB = "partial_row_wise_lamb"
    ROWWISE_ADAGRAD = "row_wise_adagrad"
    ROWWISE_RMSPROP_AR = "row_wise_rmsprop_ar"
    SHAMPOO = "shampoo"
    SHAMPOO_V2 = "shampoo_v2"
    MADGRAD = "madgrad"
    EXACT_ROWWISE_WEIGHTED_ADAGRAD = "exact_row_wise_weighted_adagrad"
    ENSEMBLE_ROWWISE_ADAGRAD = "ensemble_row_wise_adagrad"
    EMAINPLACE_ROWWISE_ADAGRAD = "ema_in_place_row_wise_adagrad"
    NONE = "none"
    FTRL = "ftrl"  # not in FBGEMM 1.9


OptimType = EmbOptimType


class SparseType(Enum):
    FP32 = "fp32"
    FP16 = "fp16"
    FP8 = "fp8"
    NFP8 = "nfp8"
    INT8 = "int8"
    INT4 = "int4"
    INT2 = "int2"
    BF16 = "bf16"
    MX4 = "mx4"


class WeightDecayMode(IntEnum):
    NONE = 0
    L2 = 1
    DECOUPLE = 2
    COUNTER = 3
    COWCLIP = 4
    DECOUPLE_GLOBAL = 5


class EmbeddingLocation(IntEnum):
    DEVICE = 0
    MANAGED = 1
    MANAGED_CACHING = 2
    HOST = 3
    MTIA = 4


class ComputeDevice(IntEnum):
    CPU = 0
    CUDA = 1
    MTIA = 2


class PoolingMode(IntEnum):
    SUM = 0
    MEAN = 1
    NONE = 2


class BoundsCheckMode(IntEnum):
    FATAL = 0
    WARNING = 1
    IGNORE = 2
    NONE = 3
    V2_IGNORE = 4
    V2_WARNING = 5
    V2_FATAL = 6


class CacheAlgorithm(Enum):
    LRU = 0
    LFU = 1


def pick(what: str, given: object, offered: Collection[_Member]) -> _Member:
    """The member that `given` stands for: one of either library's enum, or its value."""
    for member in offered:
        if isinstance(given, Enum):
            if (given.name, given.value) == (member.name, member.value):
                return member
        elif given == member.value:
            return member
    shown = f"{type(given).__name__}.{given.name}" if isinstance(given, Enum) else repr(given)
    names = ", ".join(member.name for member in offered)
    raise ArgumentError(f"{what} is {shown}, but rowgrad supports only {names}")
