"""Optimizers that update only the rows that were looked up.

Each is a :class:`torch.optim.Optimizer` for float32, float16 and bfloat16 parameters. Given the
parameters of a :class:`~rowgrad.nn.TableBatchedEmbedding`, it steps straight from the ids and the
output's gradient, so the tables' own gradient is never built. With such a gradient or a sparse one,
the other rows and their state stay as they are: a row's momentum and weight decay wait until it is
looked up again. With a dense gradient on an ordinary parameter, every row moves.

Rows lie along a parameter's first dimension, and state is always float32. :class:`SGD` explains the
arguments that all the optimizers take, and the manual's page on numerics has their formulas.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ._errors import ArgumentError
from ._optim._combined import Combined
from ._optim._optimizer import Group, Optimizer
from ._optim._optimizer_base import TableSettings

__all__ = [
    "FTRL",
    "LAMB",
    "LARS",
    "SGD",
    "Adagrad",
    "Adam",
    "Combined",
    "PartialRowwiseAdam",
    "PartialRowwiseLAMB",
    "RowwiseAdagrad",
    "SparseAdam",
]


class SGD(Optimizer):
    """Gradient descent, with torch's momentum and weight decay on the rows that have a gradient.

    It also loads the state dicts of :class:`torch.optim.SGD`. With momentum, its state is
    ``momentum_buffer``.

    Args:
        params: The parameters, or dicts that define parameter groups. Give it all the parameters of
            a table-batched module, ``gradient_norm`` included.
        lr: The learning rate. It may be a tensor of one element, also on a GPU.
        momentum: The factor by which a row's momentum decays in each of that row's steps.
        weight_decay: Adds this multiple of a row to the row's gradient.
        nesterov: Uses Nesterov's momentum. It needs a ``momentum`` above zero.
        max_gradient: Clamps each element of the incoming gradient to this magnitude. For a
            table-batched module that is the output's gradient, before it is summed into rows.
            ``None`` or 0 turns it off.
        stochastic_rounding: Rounds 16-bit parameters up or down at random, in proportion to the
            distance, so that small updates are not lost. Otherwise they are rounded to nearest.
        seed: The seed of that rounding, from 0 to ``2**63 - 1``. The same seed gives the same bits.
        table_settings: The settings that differ for some tables of a table-batched module, by table
            name, as in ``{"item": {"lr": 0.5}}``. Each such table gets a parameter group of its
            own, after the other groups, which a scheduler drives like any other. The tables of a
            module share ``nesterov``, ``max_gradient``, ``stochastic_rounding`` and ``seed``.

    Raises:
        ArgumentError: A setting is out of range, or a trained parameter has another dtype.

    Attributes:
        param_groups: The parameter groups, as in torch. A table that has settings of its own has a
            group with no parameters, and with the table's name under ``"table"``.
    """

    _kind = "sgd"
    _other_kinds = {
        "decayed_sgd": (),
        "momentum": ("momentum_buffer",),
        "nesterov": ("momentum_buffer",),
    }
    _needs_whole_rows = False
    _later_settings = {"momentum": 0.0, "nesterov": False, "weight_decay": 0.0}
    _torch_setting = "dampening"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        max_gradient: float | None = None,
        stochastic_rounding: bool = True,
        seed: int = 0,
        table_settings: TableSettings | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            max_gradient,
            stochastic_rounding,
            seed,
            table_settings,
            momentum=momentum,
            weight_decay=weight_decay,
            nesterov=nesterov,
        )
        if nesterov and not any(group.get("momentum") for group in self.param_groups):
            raise ArgumentError("SGD: nesterov is set, but momentum is 0")

    def _kind_of(self, groups: Sequence[Group]) -> str:
        kind = "sgd"
        for group in groups:
            if group.get("momentum"):
                return "nesterov" if groups[0].get("nesterov") else "momentum"
            if group.get("weight_decay"):
                kind = "decayed_sgd"
        return kind


class Adagrad(Optimizer):
    """Adagrad, which keeps a sum of squared gradients for each element.

    It also loads the state dicts of :class:`torch.optim.Adagrad`. Its state is ``sum``. The
    arguments that are not listed here are those of :class:`SGD`.

    Args:
        eps: Is added to the square root of the sum, so that nothing is divided by zero.
        initial_accumulator_value: The value at which the sums start.

    Attributes:
        param_groups: As for :class:`SGD`.
    """

    _kind = "adagrad"
    _state_names = ("sum",)
    _needs_whole_rows = False
    _later_settings = {"initial_accumulator_value": 0.0}
    _torch_setting = "lr_decay"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        *,
        eps: float = 1e-10,
        initial_accumulator_value: float = 0.0,
        max_gradient: float | None = None,
        stochastic_rounding: bool = True,
        seed: int = 0,
        table_settings: TableSettings | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            max_gradient,
            stochastic_rounding,
            seed,
            table_settings,
            eps=eps,
            initial_accumulator_value=initial_accumulator_value,
        )


class RowwiseAdagrad(Optimizer):
    """Adagrad with one sum for each row, to which a step adds the row's mean squared gradient.

    Its state, ``sum``, takes only four bytes a row, which makes it the usual choice for large
    tables. The arguments that are not listed here are those of :class:`Adagrad`.

    Args:
        weight_decay: The strength of the decay that ``decay`` chooses.
        decay: ``"l2"`` adds ``weight_decay`` times the row to its gradient. ``"decoupled"`` shrinks
            the row itself, and leaves the sum out of it.
        max_norm: Scales an updated row down to this L2 norm if it is longer. ``None`` or 0 turns it
            off.

    Attributes:
        param_groups: As for :class:`SGD`.
    """

    _kind = "rowwise_adagrad"
    _state_names = ("sum",)
    _later_settings = {"initial_accumulator_value": 0.0}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        *,
        eps: float = 1e-10,
        initial_accumulator_value: float = 0.0,
        weight_decay: float = 0.0,
        decay: str = "l2",
        max_norm: float | None = None,
        max_gradient: float | None = None,
        stochastic_rounding: bool = True,
        seed: int = 0,
        table_settings: TableSettings | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            max_gradient,
            stochastic_rounding,
            seed,
            table_settings,
            eps=eps,
            initial_accumulator_value=initial_accumulator_value,
            weight_decay=weight_decay,
            decay=decay,
            max_norm=max_norm,
        )

    def _own_settings(self, group: Group) -> dict[str, Any]:
        # With no decay, the kernels need not read the weights to measure the gradient.
        has_no_decay = group["weight_decay"] == 0 and group["decay"] == "l2"
        return {
            **super()._own_settings(group),
            "decay": "none" if has_no_decay else group["decay"],
            "max_norm": group["max_norm"] or 0.0,
        }


class _WithMoments(Optimizer):
    _state_names: tuple[str, ...] = ("exp_avg", "exp_avg_sq")

    def _own_settings(self, group: Group) -> dict[str, Any]:
        beta1, beta2 = group["betas"]
        return {**super()._own_settings(group), "beta1": beta1, "beta2": beta2}


class _WithMomentsAndDecay(_WithMoments):
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        max_gradient: float | None = None,
        stochastic_rounding: bool = True,
        seed: int = 0,
        table_settings: TableSettings | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            max_gradient,
            stochastic_rounding,
            seed,
            table_settings,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
        )


class Adam(_WithMoments):
    """Adam, with weight decay that is decoupled as in :class:`torch.optim.AdamW`.

    Its state is ``exp_avg`` and ``exp_avg_sq``, each as large as the parameter. The arguments that
    are not listed here are those of :class:`SGD`.

    Args:
        betas: The factors by which the averages of the gradient and of its square decay.
        eps: Is added to the square root of the second average, so that nothing is divided by zero.
        weight_decay: A step also takes ``lr * weight_decay`` times the row away from it.
        rowwise_bias_correction: Corrects each row's bias by that row's own count of steps, which is
            kept in the state ``row_counter``. Otherwise the whole parameter's count is used, so a
            row that first appears late takes a step about three times as long as the rate. The
            tables of a module share this setting.

    Attributes:
        param_groups: As for :class:`SGD`.
    """

    _kind = "adam"
    _other_kinds = {"rowwise_corrected_adam": ("exp_avg", "exp_avg_sq", "row_counter")}
    _later_settings = {"rowwise_bias_correction": False}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        rowwise_bias_correction: bool = False,
        max_gradient: float | None = None,
        stochastic_rounding: bool = True,
        seed: int = 0,
        table_settings: TableSettings | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            max_gradient,
            stochastic_rounding,
            seed,
            table_settings,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            rowwise_bias_correction=rowwise_bias_correction,
        )

    def _kind_of(self, groups: Sequence[Group]) -> str:
        return "rowwise_corrected_adam" if groups[0].get("rowwise_bias_correction") else "adam"

    def _reads_whole_rows(self, group: Group) -> bool:
        return bool(group.get("rowwise_bias_correction"))


class SparseAdam(_WithMoments):
    """Adam with the formula of :class:`torch.optim.SparseAdam`, whose state dicts it loads.

    It adds ``eps`` before it corrects the bias, and has neither ``weight_decay`` nor
    ``rowwise_bias_correction``. Otherwise its arguments and state are those of :class:`Adam`.

    Attributes:
        param_groups: As for :class:`SGD`.
    """

    _kind = "sparse_adam"
    _needs_whole_rows = False
    _torch_setting = "betas"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        max_gradient: float | None = None,
        stochastic_rounding: bool = True,
        seed: int = 0,
        table_settings: TableSettings | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            max_gradient,
            stochastic_rounding,
            seed,
            table_settings,
            betas=betas,
            eps=eps,
        )


class PartialRowwiseAdam(_WithMomentsAndDecay):
    """Adam with one second moment for each row, which about halves the state.

    Its arguments are those of :class:`Adam`, except for ``rowwise_bias_correction``.

    Attributes:
        param_groups: As for :class:`SGD`.
    """

    _kind = "partial_rowwise_adam"


class LAMB(_WithMomentsAndDecay):
    """Adam, with each row's step scaled so that its length is ``lr`` times the row's length.

    Its arguments and state are those of :class:`Adam`, except for ``rowwise_bias_correction``.
    Weight decay is added to the step before that is scaled.

    Attributes:
        param_groups: As for :class:`SGD`.
    """

    _kind = "lamb"


class PartialRowwiseLAMB(_WithMomentsAndDecay):
    """:class:`LAMB` with one second moment for each row, which about halves the state.

    Its arguments are those of :class:`LAMB`.

    Attributes:
        param_groups: As for :class:`SGD`.
    """

    _kind = "partial_rowwise_lamb"


class LARS(Optimizer):
    """Momentum, with each row's rate scaled by the ratio of its weight's norm to its gradient's.

    Its state is ``momentum_buffer``. The arguments that are not listed here are those of
    :class:`SGD`.

    Args:
        trust: The factor on that ratio. FBGEMM calls it ``eta``.

    Attributes:
        param_groups: As for :class:`SGD`.
    """

    _kind = "lars"
    _state_names = ("momentum_buffer",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        momentum: float = 0.9,
        *,
        trust: float = 1e-3,
        weight_decay: float = 0.0,
        max_gradient: float | None = None,
        stochastic_rounding: bool = True,
        seed: int = 0,
        table_settings: TableSettings | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            max_gradient,
            stochastic_rounding,
            seed,
            table_settings,
            momentum=momentum,
            trust=trust,
            weight_decay=weight_decay,
        )


class FTRL(Optimizer):
    """FTRL-Proximal (McMahan et al., 2013), which holds weights at exactly zero under ``l1``.

    It starts from the parameter's initial values, and not from zero. Its state is ``sum`` and
    ``clamped_linear``. The arguments that are not listed here are those of :class:`SGD`, and ``lr``
    is the paper's alpha.

    Args:
        l1: The strength of the L1 penalty.
        l2: The strength of the L2 penalty. Keras's L2 strength is half of this.
        beta: Is added to the square root of each element's sum of squared gradients, which shortens
            the first steps.

    Attributes:
        param_groups: As for :class:`SGD`.
    """

    _kind = "ftrl"
    _state_names = ("sum", "clamped_linear")
    _needs_whole_rows = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        *,
        l1: float = 0.0,
        l2: float = 0.0,
        beta: float = 0.0,
        max_gradient: float | None = None,
        stochastic_rounding: bool = True,
        seed: int = 0,
        table_settings: TableSettings | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            max_gradient,
            stochastic_rounding,
            seed,
            table_settings,
            l1=l1,
            l2=l2,
            beta=beta,
        )
