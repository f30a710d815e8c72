"""The package's errors. Each also derives from the class that torch raises for the same mistake."""


class Error(RuntimeError):
    """The base class of rowgrad's errors.

    It is raised itself when the caller's arguments are not at fault, as for a missing back end, a
    failed device or a file that cannot be written.
    """


class ArgumentError(Error, ValueError):
    """A device, dtype, shape, setting or offset is wrong. The call has changed nothing.

    A GPU reports bad offsets later, as it does an :class:`IdError`.
    """


class IdError(Error, IndexError):
    """An id lies outside its table. Its batch trains no row.

    The CPU raises it at the lookup. A GPU raises it later, perhaps at the end of a step that has
    updated everything else: see :func:`rowgrad.check`.
    """


class CapacityError(Error):
    """The rows in use do not fit in a keyed table or a cache. The call has changed nothing.

    A row is in use from its lookup until its gradient has been stepped or dropped. A GPU may report
    it later, as it does an :class:`IdError`.
    """

    # The binding sets this, so that a table can grow and try again. It holds the table's first
    # feature, the number of slots needed, and whether they are needed for candidates.
    _shortage: tuple[int, int, bool] | None = None


for _error in (Error, ArgumentError, IdError, CapacityError):
    _error.__module__ = "rowgrad"
