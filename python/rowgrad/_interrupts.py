"""Keeps Ctrl-C from cutting a step in two."""

# The wrappers in `signal` cost several times as much, and a step goes through them three times.
import _signal  # type: ignore[import-not-found]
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
