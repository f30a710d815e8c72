"""Keeps Ctrl-C, other threads and fork from cutting a step in two."""

# The wrappers in `signal` cost several times as much, and a step goes through them three times.
import _signal  # type: ignore[import-not-found]
import os
import threading
from typing import Any


class Uninterrupted:
    """A `with` block at whose end the handler of SIGINT runs, if the signal came within it."""

    def __enter__(self) -> None:
        self._caught: tuple[Any, ...] = ()
        self._handler = _signal.getsignal(_signal.SIGINT)
        if callable(self._handler):
            try:
                _signal.signal(_signal.SIGINT, self._note)
            except ValueError:  # not the main thread, which alone runs handlers
                self._handler = None

    def _note(self, *arguments: Any) -> None:
        self._caught = arguments

    def __exit__(self, *_: object) -> None:
        if callable(self._handler):
            _signal.signal(_signal.SIGINT, self._handler)
            if self._caught:
                self._handler(*self._caught)


class Lock:
    """A reentrant lock that a forked child finds free: it lacks the thread that held it."""

    _forks = 0

    def __init__(self) -> None:
        self._locks = {Lock._forks: threading.RLock()}

    def __enter__(self) -> None:
        if Lock._forks not in self._locks:
            self._locks.setdefault(Lock._forks, threading.RLock())
        self._locks[Lock._forks].acquire()

    def __exit__(self, *_: object) -> None:
        self._locks[Lock._forks].release()

    @classmethod
    def _count_fork(cls) -> None:
        cls._forks += 1


os.register_at_fork(after_in_child=Lock._count_fork)
