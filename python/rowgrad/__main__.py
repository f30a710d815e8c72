"""Prints what a build needs to link rowgrad's C++ library, a line for each option."""

import argparse
import shlex

from . import _build_flags
from ._errors import Error


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m rowgrad", description=__doc__)
    parser.add_argument("--cflags", action="store_true", help="the compiler's flags; add C++17")
    parser.add_argument("--libs", action="store_true", help="the linker's flags")
    parser.add_argument("--cmake-dir", action="store_true", help="rowgrad_DIR, for find_package")
    asked = parser.parse_args()
    if not (asked.cflags or asked.libs or asked.cmake_dir):
        parser.error("give at least one of --cflags, --libs and --cmake-dir")
    try:
        if asked.cflags:
            print(shlex.join(_build_flags.compile_flags()))
        if asked.libs:
            print(shlex.join(_build_flags.link_flags()))
        if asked.cmake_dir:
            print(_build_flags.cmake_dir())
    except Error as error:
        parser.exit(1, f"rowgrad: {error}\n")


if __name__ == "__main__":
    main()
