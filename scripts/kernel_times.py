"""Sets each launch's time on this machine's GPU beside the emulator's model of the same launch.

One program makes the launches for both: see tools/gpu_check/launches.cpp. AMD's GPUs have no model,
so there it lists the times alone.
"""

import argparse
import configparser
import csv
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
EMULATOR = ROOT / "test" / "emugpu" / "emugpu"

Figures = dict[str, str]  # a line of the emulator's profile


class Launch(NamedTuple):
    call: str
    blocks: int
    threads: int
    times: list[float]  # microseconds, in each round
    kernel: str  # empty where the runtime does not name it


class Failure(Exception):
    pass


def output_of(command: Sequence[str | Path]) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        raise Failure(
            f"{Path(command[0]).name}, status {result.returncode}: {result.stderr[-800:]}"
        )
    return result.stdout


def measure(program: Path, options: Sequence[str]) -> tuple[str, list[Launch]]:
    """The workload's size in words, and its launches."""
    # The emulator's events keep time only while it profiles.
    clock = [str(EMULATOR), "--profile", os.devnull] if "EMUGPU_CMAKE_ARGS" in os.environ else []
    size, *lines = output_of([*clock, program, "time", *options]).splitlines()
    launches = []
    for line in lines:
        figures, _, kernel = line.partition("\t")
        call, blocks, threads, *times = figures.split()
        launches.append(Launch(call, int(blocks), int(threads), [*map(float, times)], kernel))
    return size, launches


def model(program: Path, options: Sequence[str]) -> list[Figures]:
    with tempfile.NamedTemporaryFile("r") as profile:
        output_of([EMULATOR, "--profile", profile.name, "--marked", program, "mark", *options])
        # Fills and copies have no blocks.
        return [row for row in csv.DictReader(profile, delimiter="\t") if row["blocks"] != "0"]


def short_name(name: str) -> str:
    name = re.sub(r"^void |\w+::|\(anonymous namespace\)::", "", name)
    return re.sub(r"^entry<(.*?) ?>\(.*", r"\1", name).split("(")[0][:48]


def print_times(label: str, measured: float, modelled: float, rest: str = "") -> None:
    print(f"  {label:9}{measured:10.1f}{modelled:10.1f}{measured / modelled:7.2f}  {rest}".rstrip())


def figures_of(launch: Launch) -> Figures:
    times = launch.times
    summary = {"median_us": statistics.median(times), "least_us": min(times), "most_us": max(times)}
    return {"call": launch.call, **{key: f"{time:.1f}" for key, time in summary.items()}}


def list_alone(launches: Sequence[Launch]) -> list[Figures]:
    """As `pair`, with no model."""
    rows = []
    print(f"  {'':9}{'us here':>10}{'blocks':>10}  kernel")
    for launch in launches:
        row, name = figures_of(launch), short_name(launch.kernel)
        print(f"  {launch.call:9}{row['median_us']:>10}{launch.blocks:10}  {name}")
        grid = {"blocks": str(launch.blocks), "threads": str(launch.threads)}
        rows.append({**row, **grid, "name": launch.kernel})
    print(f"  {'all':9}{sum(float(row['median_us']) for row in rows):10.1f}")
    return rows


def pair(launches: Sequence[Launch], figures: Sequence[Figures]) -> list[Figures]:
    """Prints a table, and returns each launch's measured and modelled figures as one row."""
    # The blocks may differ, on a chip with another number of multiprocessors.
    if [each.threads for each in launches] != [int(row["threads"]) for row in figures]:
        raise Failure(f"the {len(launches)} launches here are not the emulator's {len(figures)}")
    rows = []
    print(f"  {'':9}{'us here':>10}{'model us':>10}{'ratio':>7}  kernel")
    for launch, row in zip(launches, figures, strict=True):
        median, name = statistics.median(launch.times), short_name(row["name"])
        if launch.blocks != int(row["blocks"]):
            name += f" ({launch.blocks} blocks, but {row['blocks']} in the model)"
        print_times(launch.call, median, float(row["model_us"]), name)
        rows.append(figures_of(launch) | row)
    here, modelled = (sum(float(row[key]) for row in rows) for key in ("median_us", "model_us"))
    print_times("all", here, modelled)
    return rows


def save(rows: Sequence[Figures], path: Path) -> None:
    with path.open("w") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter="\t", lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def workload_names() -> list[str]:
    parser = configparser.ConfigParser()
    parser.read(ROOT / "kit" / "workloads.ini")
    return parser.sections()


def compare(program: Path, table: Path, options: dict[str, list[str]], has_model: bool) -> bool:
    """Prints and saves each workload's results as they come, and goes on after a failure."""
    measured = {}
    # All of these come first, as the emulator would take the cores from them.
    for name, own in options.items():
        try:
            size, measured[name] = measure(program, own)
        except Failure as failure:
            print(f"{name}: FAILED: {failure}")
            continue
        times = (f"{statistics.median(each.times):.1f}" for each in measured[name])
        print(f"{name}, {size}, us a launch:", *times)

    rows: list[Figures] = []
    paired = 0
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        models = {
            name: pool.submit(model, program, options[name]) for name in measured if has_model
        }
        for name, launches in measured.items():
            print(f"\n{name}, row-wise Adagrad, fp32")
            try:
                listed = (
                    pair(launches, models[name].result()) if has_model else list_alone(launches)
                )
            except Failure as failure:
                print(f"  FAILED: {failure}")
                continue
            rows += [{"workload": name, **row} for row in listed]
            save(rows, table)
            paired += 1
    if rows:
        print(f"\nEvery figure of each launch is in {table}")
    return paired == len(options)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("program", type=Path)
    parser.add_argument("table", type=Path, help="where to write every figure")
    parser.add_argument("--workload")
    parser.add_argument("--no-model", action="store_true")
    arguments, rest = parser.parse_known_args()
    names = [arguments.workload] if arguments.workload else workload_names()
    arguments.table.unlink(missing_ok=True)
    options = {name: [*rest, "--workload", name] for name in names}
    return 0 if compare(arguments.program, arguments.table, options, not arguments.no_model) else 1


if __name__ == "__main__":
    sys.exit(main())
