"""When the bad ids and offsets that a GPU has met are raised.

A kernel that meets one sets the alarm, a word of host memory, so looking at it never waits. The
batch at fault trains no row. The error then comes where it costs no good batch: after the last
optimizer of a training step, or else at a later lookup.
"""

import atexit
import ctypes
import os
import sys
import weakref
from typing import Any, TypeVar

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import _callers, _core
from ._devices import is_capturing
from ._errors import Error

# In training, this many lookups leave a set alarm for the step to raise. The next raises itself.
PATIENCE = 256

_Fault = TypeVar("_Fault", bound=Error)


class _Watch:
    """The process's one alarm, with the devices, tables and optimizers that a report involves."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.pinned = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=True)
        self.alarm = ctypes.c_uint32.from_address(self.pinned.data_ptr())
        self.devices: set[torch.device] = set()
        self.statuses: weakref.WeakSet[Status] = weakref.WeakSet()
        self.orphans: list[_core.Kernels] = []  # of freed modules, whose faults still count
        self.steps = 0
        # A training step may have several optimizers. One that a lookup has followed is its last.
        self.latest: weakref.ref[Any] | None = None
        self.last_ones: weakref.WeakSet[Any] = weakref.WeakSet()

    def wait(self) -> None:
        for device in [*self.devices]:
            torch.cuda.synchronize(device)


_watch: _Watch | None = None


class Status:
    """The faults and skipped ids that the kernels of one set of tables have met."""

    def __init__(self) -> None:
        self.skipped = 0  # ids, in all
        self._kernels: list[_core.Kernels] = []
        self._errors: list[Error] = []  # read from the device, and not yet raised
        self._is_on_gpu = False
        self._steps_seen = 0
        self._lookups_waited = 0

    def add(self, kernels: _core.Kernels, device: torch.device) -> None:
        self._kernels.append(kernels)
        if _watch is not None and device.type != "cpu":
            self._is_on_gpu = True
            _watch.devices.add(device)
            _watch.statuses.add(self)
            weakref.finalize(self, _watch.orphans.append, kernels)

    def read(self) -> None:
        """Waits for the current stream. Counts the skipped ids, and keeps a fault for later."""
        for kernels in [*self._kernels]:
            try:
                self.skipped += kernels.check()
            except Error as error:
                self._errors.append(error)

    def take_new(self, kind: type[_Fault]) -> _Fault | None:
        """Reads, and hands over a fault of this kind if one has come since the last read."""
        earlier = len(self._errors)
        self.read()
        found = next((each for each in self._errors[earlier:] if isinstance(each, kind)), None)
        if found is not None:
            self._errors.remove(found)
        return found

    def check(self) -> None:
        """Waits for any GPU, and raises what these kernels have met."""
        if _watch is not None and self._is_on_gpu:
            _watch.wait()
        _raise([self])

    def before_gpu_lookup(self, trains: bool) -> None:
        """Raises an earlier fault now if no step will, or if the steps have taken too long to."""
        watch = _watch
        assert watch is not None
        if watch.latest is not None:
            optimizer, watch.latest = watch.latest(), None
            if optimizer is not None:
                watch.last_ones.add(optimizer)
        # A frozen table can be part of a training step too.
        is_training, self._steps_seen = trains or self._steps_seen != watch.steps, watch.steps
        self._lookups_waited = self._lookups_waited + 1 if watch.alarm.value else 0
        if self._lookups_waited > (PATIENCE if is_training else 0) and not is_capturing():
            check()


def alarm_address() -> int:
    """Returns the alarm's address for new kernels on a GPU. It may wait, as making those does."""
    global _watch
    if _watch is None:
        _watch = _Watch()
        register_optimizer_step_post_hook(_after_torch_step)
        atexit.register(_report_at_exit)
    if _watch.orphans and not is_capturing():
        done = len(_watch.orphans)
        _watch.wait()
        if not _watch.alarm.value:
            del _watch.orphans[:done]
    return _watch.pinned.data_ptr()


def check() -> None:
    if (watch := _watch) is None:
        return
    watch.wait()
    if not watch.alarm.value:
        return
    watch.alarm.value = 0
    watch.wait()  # for a kernel of another thread that had set it, and is still recording
    freed = Status()
    while watch.orphans:
        freed._kernels.append(watch.orphans.pop())
    _raise([freed, *watch.statuses])


def _raise(statuses: list[Status]) -> None:
    errors = []
    for status in statuses:
        status.read()
        errors += status._errors
        status._errors = []
    if errors:
        raise type(errors[0])("; and ".join(map(str, errors)))


def after_step(optimizer: torch.optim.Optimizer) -> None:
    """Raises any fault if this optimizer is known to be the last of its training step."""
    if (watch := _watch) is None:
        return
    watch.steps += 1
    watch.latest = weakref.ref(optimizer)
    if watch.alarm.value and optimizer in watch.last_ones and not is_capturing():
        if not _callers.is_under_grad_scaler():
            check()


def _after_torch_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        after_step(optimizer)


def _report_at_exit() -> None:
    try:
        if _watch is not None and _watch.alarm.value:
            check()
    except Error as error:
        print(f"rowgrad: a GPU met bad data that was never raised: {error}", file=sys.stderr)


def _drop_watch_in_child() -> None:
    """A forked child has neither the GPUs nor the pinned memory, and must not free it either."""
    global _watch
    _kept_from_parents.append(_watch)
    _watch = None


_kept_from_parents: list[_Watch | None] = []
os.register_at_fork(after_in_child=_drop_watch_in_child)
