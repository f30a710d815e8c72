"""Warns when a module's own optimizer has stepped with a gradient that GradScaler had scaled.

That step runs during backward, which cannot tell that its loss was scaled. It shows only
afterwards, when the scaler steps some other optimizer.
"""

import warnings
import weakref

from .._callers import is_loss_scaled
from .._gradient._owner import Owner

# The tables that have stepped in backward since any other optimizer's step.
stepped_in_backward: "weakref.WeakSet[Owner]" = weakref.WeakSet()


def warn_of_scaled_steps() -> None:
    """Only warns, since Adagrad and Adam take nearly the same step at any constant scale."""
    if not stepped_in_backward:
        return
    labels = sorted(owner.layout.label for owner in stepped_in_backward)
    stepped_in_backward.clear()
    if labels and is_loss_scaled():
        warnings.warn(
            f"{labels[0]}: the module's own optimizer has stepped during backward, with the "
            "gradient that GradScaler had scaled; build the module without an optimizer, and give "
            "its parameters to one from rowgrad.optim",
            RuntimeWarning,
            stacklevel=2,
        )
