"""Prints the report."""

import statistics

from .launches import Cost, Launch, Passes, cost_of, short_name
from .sides import OURS, PEERS

PASSES = ("forward", "backward")
_TOLERATED_LOSS = 1.1

Costs = dict[str, dict[str, Cost]]  # of a case, by side and pass


def _print_cost(label: str, cost: Cost, note: str = "") -> None:
    print(f"  {label:20}{''.join(f'{figure:10.1f}' for figure in cost)}  {note}".rstrip())


def _describe(launch: Launch) -> str:
    shape = "{registers} registers, {resident_warps} warps, {round_trips} trips".format_map(launch)
    bounds = ("issue", "latency", "longest_block", "l2", "dram")
    times = " ".join(f"{bound} {float(launch[f'model_{bound}_us']):.0f}" for bound in bounds)
    return f"{short_name(launch)[:70]} [{shape}; {times}]"


def print_costs(sides: dict[str, Passes], parts: int, with_kernels: bool) -> None:
    print(f"  {'':20}{'M instr.':>10}{'DRAM MB':>10}{'model us':>10}")
    for title in ("forward", "early plan", "backward"):
        for side in (side for side in sides if title in sides[side]):
            _print_cost(f"{title} {side}", cost_of(sides[side][title], parts))
            for launch in sides[side][title] if with_kernels else []:
                if (cost := cost_of([launch], parts)).microseconds >= 5:
                    _print_cost("", cost, _describe(launch))


def print_counts(cases: dict[str, dict[str, float | None]]) -> None:
    print("rowgrad's warp instructions for a distinct row of the update, a lookup of a long row, a")
    print("lookup going forward, and 32 lookups in its plan kernels. DRAM is the modelled bytes")
    print("after the plan over the least possible; writes that are still in the L2 do not count.")
    print(f"{'':16}" + "".join(f"{title:>10}" for title in next(iter(cases.values()))))
    for name, counts in cases.items():
        cells = ("-" if count is None else f"{count:.2f}" for count in counts.values())
        print(f"{name:16}" + "".join(f"{cell:>10}" for cell in cells))
    print()


def print_ratios(cases: dict[str, Costs], peer: str) -> None:
    rows = {
        name: [
            ratio
            for ours, theirs in ((costs[OURS][title], costs[peer][title]) for title in PASSES)
            for ratio in (
                theirs.instructions / ours.instructions,
                theirs.microseconds / ours.microseconds,
            )
        ]
        for name, costs in cases.items()
        if OURS in costs and peer in costs
    }
    if not rows:
        return
    columns = zip(*rows.values(), strict=True)
    rows["geometric mean"] = [statistics.geometric_mean(column) for column in columns]
    print(f"{peer}'s over rowgrad's, so above 1 rowgrad leads. Times are modelled, not measured.")
    print(f"{'':16}" + "".join(f"{title:>24}" for title in PASSES))
    print(f"{'':16}" + f"{'instructions':>16}{'time':>8}" * len(PASSES))
    for name, ratios in rows.items():
        print(f"{name:16}" + ("{:16.2f}{:8.2f}" * len(PASSES)).format(*ratios))
    print()


def losses(costs: Costs) -> list[str]:
    """The passes that take us over a tenth longer than their best peer."""
    found = []
    for title in PASSES:
        best, peer = min((costs[p][title].microseconds, p) for p in PEERS if p in costs)
        if (ratio := costs[OURS][title].microseconds / best) > _TOLERATED_LOSS:
            found.append(f"{title} takes {ratio:.2f} times {peer}'s")
    return found


def print_losses(cases: dict[str, Costs]) -> None:
    compared = {name: losses(c) for name, c in cases.items() if OURS in c and len(c) > 1}
    for name, found in compared.items():
        if found:
            print(f"LOST  {name:16}{'; '.join(found)}")
    if compared:
        count = sum(map(bool, compared.values()))
        print(f"{count} of {len(compared)} lost to the best peer by over a tenth, as modelled.")
