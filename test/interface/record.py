"""Adds what is new to the listing of the public interface, and to the checkpoint beside it."""

import argparse

import checkpoint
import command
import headers
import package
import stored
import stored_dtensor
import stored_modules
import stored_torchrec
import switches
from listing import FOLDER, breaks, listed


def main():
    parser = argparse.ArgumentParser(prog="./run interface", description=__doc__)
    parser.add_argument("program", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    parts = {part.__name__: part.describe() for part in (headers, package, switches)}
    parts["command"] = command.describe(arguments.program)
    lost = "".join(breaks(listed(name), lines) for name, lines in parts.items())
    if lost:
        parser.exit(1, f"{lost}Nothing was written.\n")
    for name, lines in parts.items():
        if lines != listed(name):
            (FOLDER / f"{name}.txt").write_text("".join(f"{line}\n" for line in lines))
            print(f"wrote test/interface/{name}.txt")
    for key in checkpoint.add_new_runs():
        print(f"added {key} to test/interface/{checkpoint.PATH.name}")
    for name in stored.add_new_runs(stored_modules.RUNS, stored_dtensor.RUNS, stored_torchrec.RUNS):
        print(f"wrote test/interface/stored/{name}.zip")


if __name__ == "__main__":
    main()
