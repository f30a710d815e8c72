"""Runs a training step through rowgrad's module and through its peers on the emulated GPU.

Instructions are counted. DRAM bytes and times come from a MODEL, and are not measurements.

A large case runs on one N-th of the chip with one N-th of its batch, to save time.
Its time then stands for the full case's as it is, and its counts are printed times N. Only the
L1 is not scaled, which flatters lookups of skewed ids. `--slice 1` runs the real thing.
"""

import argparse
import io
import sys

from . import agreement, figures, keyed, peer_cache, sides
from .batch import Batch, make_batch
from .cases import DTYPE_BYTES, Case, standard_cases, variants
from .counts import counts_of
from .launches import cost_of, with_early_plan_apart
from .runs import Run, fastest
from .sides import OURS, PEERS


def _parse() -> tuple[list[Case], argparse.Namespace]:
    standard, others = standard_cases(), variants()
    parser = argparse.ArgumentParser(
        prog="./run gpu-model",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"of {', '.join(standard)} (default: all)")
    add("--variants", action="store_true", help=f"run these, or name some: {', '.join(others)}")
    add("--kernels", action="store_true", help="list launches of 5 us or more, with their bounds")
    add("--counts", action="store_true", help="print our costs for a row and for a lookup")
    add("--torch", action="store_true", help="run torch beside the standard workloads too (slow)")
    add("--only", choices=(OURS, *PEERS), help="run one side, and check nothing")
    add("--reuse-peers", action="store_true", help="take the peers from earlier runs, if any")
    add("--stale-peers", action="store_true", help="the same, though the emulator has changed")
    add("--early-plan", action="store_true", help="plan at forward time, and list that apart")
    add(
        "--keyed",
        nargs="?",
        const="lru,lfu",
        metavar="LIST",
        help=f"run keyed tables beside plain ones, on {', '.join(keyed.WORKLOADS)} by default; "
        f"a list with commas from {', '.join(keyed.MANNERS)} (default: %(const)s)",
    )
    divisors = [n for n in range(1, 133) if 132 % n == 0]
    add("--slice", type=int, choices=divisors, metavar="N", help="a divisor of 132")
    add("--dtype", choices=DTYPE_BYTES, help="of the tables (default: the case's, mostly fp32)")
    options = parser.parse_args()
    known = standard | others
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"no such workload or variant: {', '.join(unknown)}")
    options.keyed = [*dict.fromkeys(options.keyed.split(","))] if options.keyed else []
    if unknown := [each for each in options.keyed if each not in keyed.MANNERS]:
        parser.error(f"--keyed takes {', '.join(keyed.MANNERS)}, not {', '.join(unknown)}")
    if options.keyed and (options.variants or others.keys() & options.names):
        parser.error("--keyed runs only the standard workloads")
    usual = keyed.WORKLOADS if options.keyed else standard
    names = dict.fromkeys([*options.names, *(others if options.variants else ())]) or usual
    if any("+" in each for each in options.keyed):
        options.slice = options.slice or 1  # one block chooses a table's slots, on any slice
    return [
        case._replace(parts=options.slice or case.parts, dtype=options.dtype or case.dtype)
        for case in (known[name] for name in names)
    ], options


def _run_ours(case: Case, options: argparse.Namespace) -> Run | None:
    if not options.early_plan:
        return fastest(case, [OURS])
    if not (run := fastest(case, [f"{OURS}:early"])):
        return None
    run = run._replace(passes=with_early_plan_apart(run.passes))
    if not run.passes["early plan"]:
        print(f"  {OURS} started no plan at forward time, so it is still in backward")
    return run


def _run_peer(side: str, case: Case, batch: Batch, options: argparse.Namespace) -> Run | None:
    run = None
    if options.reuse_peers or options.stale_peers:
        run = peer_cache.load(side, case, batch, of_any_emulator=options.stale_peers)
        print(f"  {side} is {'from the cache' if run else 'not in the cache, so it runs'}")
    if not run and (run := fastest(case, sides.ways(side, case))):
        peer_cache.store(side, case, batch, run)
    if run and side == "torch":
        step = sides.other_step(side, case) or "SGD"
        print(f"  torch has a {run.way.partition(':')[2]} gradient, and takes a step of {step}")
    return run


def _compare(case: Case, batch: Batch, options: argparse.Namespace) -> tuple[dict[str, Run], bool]:
    """The runs that ended, and whether all did and agree."""
    has_torch = options.torch or case.name in variants() or sides.why_not("fbgemm", case)
    wanted = [options.only] if options.only else [OURS, "fbgemm", *["torch"] * bool(has_torch)]
    runs, is_sound = {}, True
    for side in wanted:
        if reason := sides.why_not(side, case):
            print(f"  {side} cannot run this: {reason}")
            continue
        run = _run_ours(case, options) if side == OURS else _run_peer(side, case, batch, options)
        if run:
            runs[side] = run
        else:
            print(f"  {side} FAILED")
            is_sound = False
    peers = [side for side in PEERS if side in runs and OURS in runs]
    verdicts = [agreement.check(case, runs[OURS], side, runs[side]) for side in peers]
    if not verdicts:
        print("  No results were checked")
    return runs, is_sound and all(verdicts)


def main() -> None:
    cases, options = _parse()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # to stay in order with what the steps print
    costs, counts, failed = {}, {}, []
    for case in cases:
        if options.keyed:
            if not keyed.compare(case, options.keyed, options.kernels):
                failed.append(case.name)
            continue
        print(case.describe())
        batch = make_batch(case)
        runs, is_sound = _compare(case, batch, options)
        passes = {side: run.passes for side, run in runs.items()}
        del runs  # their results are large
        figures.print_costs(passes, case.parts, options.kernels)
        print()
        if not is_sound:
            failed.append(case.name)
            continue
        costs[case.name] = {
            side: {title: cost_of(launches, case.parts) for title, launches in own.items()}
            for side, own in passes.items()
        }
        if options.counts and OURS in passes:
            counts[case.name] = counts_of(case, batch, passes[OURS])
    if counts:
        figures.print_counts(counts)
    if options.early_plan:
        print(
            "An early plan is in neither of rowgrad's passes below. The peers' are in backward.\n"
        )
    for peer in PEERS:
        figures.print_ratios(costs, peer)
    figures.print_losses(costs)
    if failed:
        sys.exit(f"gpu-model: these failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
