"""Asks for a GPU back end before and after importing its module, and prints what is wrong."""

import importlib
import sys

import rowgrad
from rowgrad import _core
from rowgrad._layout import Settings

platform = sys.argv[1]


def fault_of(backend: str) -> str:
    table = ("table", 1, 1, None, False, (0, 1), (0, 0), (0, 0, 0))
    try:
        _core.Tables(backend, 0, 0, False, None, 0, [table], [(0, "sum")], Settings())
    except rowgrad.Error as error:
        return str(error)
    return "nothing"


print("before:", fault_of(platform))
importlib.import_module(f"rowgrad._{platform}")
print("after:", fault_of(platform))
if platform == "hip":
    print("tuned:", fault_of("hip_tuned"))
