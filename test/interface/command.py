"""The commands and flags of `rowgrad`, from its help. As a script, it checks PROGRAM's."""

import re
import subprocess
import sys

from listing import complaint, listed, under


def help_of(*words):
    return subprocess.run([*words, "--help"], capture_output=True, text=True, check=True).stdout


def describe(program):
    lines = []
    for command in re.findall(r"^  ([a-z]\S*)", help_of(program), re.M):
        flags = []
        pattern = r"^  (--\S+ \S+) +(.*?)( \(default .*\))?$"
        for flag, text, default in re.findall(pattern, help_of(program, command), re.M):
            choices = text.split(", ") if re.fullmatch(r"\w+(, \w+)+", text) else []
            flags += under(flag + default, choices)
        lines += under(f"rowgrad {command}", flags)
    return lines


if __name__ == "__main__":
    sys.exit(complaint(listed("command"), describe(sys.argv[1])) or None)
