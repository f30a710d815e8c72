"""FBGEMM's record of an optimizer's settings, to and from those of rowgrad.optim."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import optim
from .._errors import ArgumentError
from .._optim._optimizer import Group, Optimizer
from ._enums import OptimType, WeightDecayMode, pick
from ._options import Options, extra_flags


class OptimizerArgs(NamedTuple):
    """FBGEMM's fields. Many are for optimizers that rowgrad lacks, and have no effect."""

    stochastic_rounding: bool = True
    gradient_clipping: bool = False
    max_gradient: float = 1.0
    max_norm: float = 0.0
    eps: float = 1e-8
    beta1: float = 0.9
    beta2: float = 0.999
    weight_decay: float = 0.0
    weight_decay_mode: int = 0
    eta: float = 0.001
    momentum: float = 0.9
    counter_halflife: int = -1
    adjustment_iter: int = -1
    adjustment_ub: float = 1.0
    learning_rate_mode: int = -1
    grad_sum_decay: int = -1
    tail_id_threshold: float = 0
    is_tail_id_thresh_ratio: int = 0
    total_hash_size: int = 0
    weight_norm_coefficient: float = 0.0
    lower_bound: float = 0.0
    regularization_mode: int = 0
    use_rowwise_bias_correction: bool = False
    ar_alpha: float = 0.0
    ema_beta: float = 0.99
    min_shrinkage: float = 0.1


_DECAYS = {
    WeightDecayMode.NONE: "none",
    WeightDecayMode.L2: "l2",
    WeightDecayMode.DECOUPLE: "decoupled",
}
_MOMENTS = ("betas", "eps", "weight_decay")
# Each class, with the settings that it reads. As in FBGEMM, the others are ignored.
_OPTIMIZERS: dict[OptimType, tuple[type[Optimizer], tuple[str, ...]]] = {
    OptimType.EXACT_SGD: (optim.SGD, ()),
    OptimType.EXACT_ADAGRAD: (optim.Adagrad, ("eps",)),
    OptimType.EXACT_ROWWISE_ADAGRAD: (
        optim.RowwiseAdagrad,
        ("eps", "weight_decay", "decay", "max_norm"),
    ),
    OptimType.ADAM: (optim.Adam, (*_MOMENTS, "rowwise_bias_correction")),
    OptimType.PARTIAL_ROWWISE_ADAM: (optim.PartialRowwiseAdam, _MOMENTS),
    OptimType.LAMB: (optim.LAMB, _MOMENTS),
    OptimType.PARTIAL_ROWWISE_LAMB: (optim.PartialRowwiseLAMB, _MOMENTS),
    OptimType.LARS_SGD: (optim.LARS, ("momentum", "trust", "weight_decay")),
    OptimType.FTRL: (optim.FTRL, ("l1", "l2", "beta")),
}
_READ = {
    ours: (*names, "max_gradient", "stochastic_rounding") for ours, names in _OPTIMIZERS.values()
}


def read_by(optimizer: Optimizer) -> Group:
    """The settings that FBGEMM's arguments reach. The class may have more, as SGD's momentum."""
    group = optimizer.param_groups[0]
    return {name: group[name] for name in _READ[type(optimizer)] if name in group}


def given_in(options: Options) -> OptimizerArgs:
    given = {name: value for name, value in vars(options).items() if name in OptimizerArgs._fields}
    is_corrected = bool(extra_flags(options).get("use_rowwise_bias_correction"))
    given["use_rowwise_bias_correction"] = is_corrected
    mode = pick("weight_decay_mode", options.weight_decay_mode, _DECAYS).value
    return OptimizerArgs(**given)._replace(weight_decay_mode=mode, regularization_mode=mode)


def settings_of(arguments: OptimizerArgs) -> dict[str, Any]:
    if arguments.gradient_clipping and arguments.max_gradient == 0:
        raise ArgumentError("max_gradient is 0, but must be positive under gradient_clipping")
    return {
        "eps": arguments.eps,
        "betas": (arguments.beta1, arguments.beta2),
        "weight_decay": arguments.weight_decay,
        "decay": _DECAYS[pick("weight_decay_mode", arguments.weight_decay_mode, _DECAYS)],
        "rowwise_bias_correction": arguments.use_rowwise_bias_correction,
        "max_norm": arguments.max_norm,
        "momentum": arguments.momentum,
        "trust": arguments.eta,
        "max_gradient": arguments.max_gradient if arguments.gradient_clipping else None,
        "stochastic_rounding": arguments.stochastic_rounding,
    }


def in_use(given: OptimizerArgs, optimizer: Optimizer) -> OptimizerArgs:
    """Returns `given` with the optimizer's present settings, which a scheduler may have changed."""
    group = read_by(optimizer)
    now = {name: value for name, value in group.items() if name in OptimizerArgs._fields}
    now["gradient_clipping"] = bool(group["max_gradient"])
    now["max_gradient"] = group["max_gradient"] or given.max_gradient
    if "betas" in group:
        now["beta1"], now["beta2"] = group["betas"]
    if "trust" in group:
        now["eta"] = group["trust"]
    if "decay" in group:
        now["weight_decay_mode"] = next(m.value for m in _DECAYS if _DECAYS[m] == group["decay"])
    return given._replace(**now)


def optimizer_maker(options: Options) -> Callable[[list[Tensor]], Optimizer]:
    ours, _ = _OPTIMIZERS[pick("optimizer", options.optimizer, _OPTIMIZERS)]
    settings = settings_of(given_in(options))
    if settings["rowwise_bias_correction"] and ours is not optim.Adam:
        raise ArgumentError(f"use_rowwise_bias_correction is for ADAM, not for {ours.__name__}")
    settings.update(l1=options.ftrl_l1_reg, l2=options.ftrl_l2_reg, beta=options.ftrl_beta)
    chosen = {name: settings[name] for name in _READ[ours]}
    seed = torch.initial_seed() % 2**63
    return functools.partial(ours, lr=float(options.learning_rate), seed=seed, **chosen)
