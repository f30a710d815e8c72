"""A progress bar on standard error."""

import sys

_CELLS = 30


class Progress:
    """It redraws one line on a terminal. Elsewhere it prints a line for each quarter."""

    def __init__(self, title: str, total: int) -> None:
        self._title = title
        self._total = max(total, 1)
        self._on_terminal = sys.stderr.isatty()
        self._shown = 0

    def show(self, done: int, note: str = "") -> None:
        done = min(done, self._total)
        stage = done * (100 if self._on_terminal else 4) // self._total
        if stage == self._shown:
            return
        self._shown = stage
        bar = "#" * (done * _CELLS // self._total)
        line = f"{self._title} [{bar:<{_CELLS}}] {done * 100 // self._total:3}% {note}".rstrip()
        sys.stderr.write(f"\r{line}\x1b[K" if self._on_terminal else f"{line}\n")
        sys.stderr.flush()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._on_terminal and self._shown:
            sys.stderr.write("\n")
