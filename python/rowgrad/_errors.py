"""Each error is also what torch raises for the same mistake."""


class Error(RuntimeError):
    """The base of rowgrad's errors. On its own: a missing back end, or a failed device."""


class ArgumentError(Error, ValueError):
    """A wrong device, dtype, shape, setting or offset. Nothing has changed."""


class IdError(Error, IndexError):
    """An id outside its table. No weight or state has changed."""


for _error in (Error, ArgumentError, IdError):
    _error.__module__ = "rowgrad"
