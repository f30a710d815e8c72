"""Makes our modules known to Opacus, which goes by a module's exact type, without importing it.

Opacus asks a module for its parameters before it looks the type up. So our modules introduce
themselves there, and it does not matter which package was imported first.
"""

import functools
import sys
from typing import Any

import torch

from ._distributed import is_dtensor
from ._errors import ArgumentError


def _opacus() -> Any:
    """Returns the Opacus package, or None unless its import has finished."""
    if torch.compiler.is_compiling():
        return None
    found = sys.modules.get("opacus")
    return found if hasattr(found, "PrivacyEngine") else None


def introduce(ours: type, theirs: type) -> None:
    """Whatever Opacus has for torch's class, now or later, serves ours too."""
    if (opacus := _opacus()) is None:
        return
    validator = opacus.validators.ModuleValidator
    ghost = getattr(opacus, "GradSampleModuleFastGradientClipping", None)
    samplers = opacus.GradSampleModule.GRAD_SAMPLERS, getattr(ghost, "NORM_SAMPLERS", {})
    for registry in (*samplers, validator.VALIDATORS, validator.FIXERS):
        if theirs in registry and ours not in registry:
            registry[ours] = functools.partial(_delegate, registry, theirs)


def _delegate(
    registry: dict[type, Any], theirs: type, module: Any, *more: Any, **named: Any
) -> Any:
    weight = module._parameters.get("weight")
    # Under tensor parallelism, Opacus adds up the ranks' norms unless the type is torch's
    # Embedding and the shards are rows. Each rank has the whole norm then.
    if theirs is torch.nn.Embedding and hasattr(weight, "merge_flag") and is_dtensor(weight):
        weight.merge_flag = weight.merge_flag and not weight.placements[0].is_shard(0)  # type: ignore[attr-defined]
    return registry[theirs](module, *more, **named)


def introduce_as_unsupported(kind: type) -> None:
    """Opacus's validator will report a trainable module of this table-batched class."""
    if (opacus := _opacus()) is not None:
        error = opacus.validators.errors.UnsupportedModuleError
        opacus.validators.ModuleValidator.VALIDATORS.setdefault(
            kind, lambda module: [error(str(refusal(module._layout.label)))]
        )


def refusal(label: str) -> ArgumentError:
    return ArgumentError(
        f"{label}: a table-batched module has no per-sample gradients, so Opacus cannot train it "
        "privately; use rowgrad.nn.Embedding or EmbeddingBag, or call its requires_grad_(False)"
    )
