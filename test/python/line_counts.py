"""A measure of how long Python code takes, which a busy machine does not disturb."""

import gc
import itertools
import sys


def lines_run(work):
    """Calls `work`, and counts the lines, calls and returns that Python goes through."""
    events, earlier = itertools.count(), sys.gettrace()

    def trace(*_):
        next(events)
        return trace

    gc.disable()  # or the finalizers of earlier tests' objects may be counted
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(earlier)
        gc.enable()
    return next(events)
