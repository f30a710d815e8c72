"""Enums with the names and values of FBGEMM's, so that either kind can be passed."""

from collections.abc import Collection
from enum import Enum, IntEnum
from typing import TypeVar

from .._errors import ArgumentError

_Member = TypeVar("_Member", bound=Enum)


class EmbOptimType(Enum):
    """Chooses the optimizer of a module. ``OptimType`` is another name for this enum.

    Some members exist only to match FBGEMM's enum, and a module refuses them.

    Attributes:
        EXACT_SGD: :class:`rowgrad.optim.SGD`, without momentum or weight decay.
        EXACT_ADAGRAD: :class:`rowgrad.optim.Adagrad`.
        EXACT_ROWWISE_ADAGRAD: :class:`rowgrad.optim.RowwiseAdagrad`.
        ADAM: :class:`rowgrad.optim.Adam`.
        PARTIAL_ROWWISE_ADAM: :class:`rowgrad.optim.PartialRowwiseAdam`.
        LAMB: :class:`rowgrad.optim.LAMB`.
        PARTIAL_ROWWISE_LAMB: :class:`rowgrad.optim.PartialRowwiseLAMB`.
        LARS_SGD: :class:`rowgrad.optim.LARS`.
        FTRL: :class:`rowgrad.optim.FTRL`, which FBGEMM 1.9 lacks.
        SGD: Refused. Use ``EXACT_SGD``.
        ROWWISE_ADAGRAD: Refused. Use ``EXACT_ROWWISE_ADAGRAD``.
        NONE: Refused. Use :class:`rowgrad.nn.TableBatchedEmbedding` with an optimizer outside it.
        ROWWISE_RMSPROP_AR: Refused.
        SHAMPOO: Refused.
        SHAMPOO_V2: Refused.
        MADGRAD: Refused.
        EXACT_ROWWISE_WEIGHTED_ADAGRAD: Refused.
        ENSEMBLE_ROWWISE_ADAGRAD: Refused.
        EMAINPLACE_ROWWISE_ADAGRAD: Refused.
    """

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
    FTRL = "ftrl"


OptimType = EmbOptimType


class SparseType(Enum):
    """Names the dtype of tables or outputs. A module refuses those of 8 bits or fewer.

    Attributes:
        FP32: ``torch.float32``.
        FP16: ``torch.float16``.
        BF16: ``torch.bfloat16``.
        FP8: Refused.
        NFP8: Refused.
        INT8: Refused.
        INT4: Refused.
        INT2: Refused.
        MX4: Refused.
    """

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
    """Chooses how row-wise Adagrad applies ``weight_decay``.

    Attributes:
        NONE: There is no decay, whatever ``weight_decay`` is.
        L2: A multiple of the row is added to its gradient.
        DECOUPLE: The row itself shrinks.
        COUNTER: Refused.
        COWCLIP: Refused.
        DECOUPLE_GLOBAL: Refused.
    """

    NONE = 0
    L2 = 1
    DECOUPLE = 2
    COUNTER = 3
    COWCLIP = 4
    DECOUPLE_GLOBAL = 5


class EmbeddingLocation(IntEnum):
    """Says where a table's rows lie.

    Attributes:
        DEVICE: In the GPU's memory.
        MANAGED: In host memory, with a cache on the GPU that grows to hold the rows in use.
        MANAGED_CACHING: The same, but the cache starts at ``cache_load_factor`` of the rows.
        HOST: In host memory, for the CPU. Such a table cannot share a module with the others.
        MTIA: Refused.
    """

    DEVICE = 0
    MANAGED = 1
    MANAGED_CACHING = 2
    HOST = 3
    MTIA = 4


class ComputeDevice(IntEnum):
    """Says which device looks a table up.

    Attributes:
        CPU: Goes with the location ``HOST``.
        CUDA: Goes with the other locations, also on AMD's GPUs.
        MTIA: Refused.
    """

    CPU = 0
    CUDA = 1
    MTIA = 2


class PoolingMode(IntEnum):
    """Says how the rows of a bag are combined.

    Attributes:
        SUM: They are added.
        MEAN: They are averaged.
        NONE: Each id gives a row of the output. All tables must then have one width.
    """

    SUM = 0
    MEAN = 1
    NONE = 2


class BoundsCheckMode(IntEnum):
    """Says what happens to an id outside its table. Bad offsets are always an error.

    Attributes:
        FATAL: It raises :class:`rowgrad.IdError`, and its batch trains no row.
        WARNING: It is left out of its bag, with a ``RuntimeWarning``.
        IGNORE: It is left out of its bag silently.
        NONE: The same as ``FATAL``, since ids are always checked.
        V2_IGNORE: The same as ``IGNORE``.
        V2_WARNING: The same as ``WARNING``.
        V2_FATAL: The same as ``FATAL``.
    """

    FATAL = 0
    WARNING = 1
    IGNORE = 2
    NONE = 3
    V2_IGNORE = 4
    V2_WARNING = 5
    V2_FATAL = 6


class CacheAlgorithm(Enum):
    """Chooses the row that leaves the full cache of a ``MANAGED_CACHING`` table.

    Attributes:
        LRU: The least recently used row.
        LFU: The least frequently used row.
    """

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
