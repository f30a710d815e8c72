"""Who runs a case, and in which ways."""

from .cases import Case, mean_lookups

OURS = "rowgrad"
PEERS = ("fbgemm", "torch")


def why_not(side: str, case: Case) -> str:
    """Why the side cannot run the case, or nothing if it can."""
    return "it has no bf16 tables" if side == "fbgemm" and case.dtype == "bf16" else ""


def ways(side: str, case: Case) -> list[str]:
    """The ways in which the side can take the step. All are run, and the fastest is reported."""
    if side != "torch":
        return [side]
    rows = sum(table.rows for table in case.workload.tables)
    # A dense gradient moves four rows for each in the table, and a sparse one four for each id.
    # Dense Adam is another optimizer: it moves the rows that have no gradient.
    may_be_dense = rows <= 2 * mean_lookups(case.workload) and case.optimizer != "adam"
    return ["torch:sparse"] + ["torch:dense"] * may_be_dense


def other_step(side: str, case: Case) -> str:
    """Empty if the side's step gives the same rows as ours, and otherwise what it takes."""
    if side != "torch" or case.optimizer == "sgd":
        return ""
    if case.optimizer == "adam":
        return "SparseAdam, whose eps differs"
    return "SGD, which moves about the bytes of the row-wise Adagrad that it lacks"
