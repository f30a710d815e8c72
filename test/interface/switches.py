"""The environment variables, the CMake options and the flags of `python -m rowgrad`."""

import re

from listing import ROOT, under


def text_of(*patterns):
    return "\n".join(path.read_text() for each in patterns for path in sorted(ROOT.glob(each)))


def variables(text):
    return sorted(set(re.findall(r'"((?:ROWGRAD|FBGEMM)_[A-Z_]+)"', text)))


def cmake_options():
    """The advanced ones serve the project's own scripts, and are not promised."""
    text = text_of("CMakeLists.txt", "cmake/**/*.cmake", "src/**/CMakeLists.txt")
    advanced = " ".join(re.findall(r"mark_as_advanced\((.*?)\)", text, re.S)).split()
    options = re.findall(r'\boption\((\w+)\s+"[^"]*"\s+(\S+)\)', text)
    options += re.findall(r"\bset\((ROWGRAD_\w+)\s+(\S+)\s+CACHE (?!INTERNAL)", text)
    return [f"{name} = {default}" for name, default in sorted(options) if name not in advanced]


def describe():
    sources = text_of("src/**/*.[ch]pp", "python/**/*.py", "python/*.cpp")
    flags = re.findall(r'add_argument\(\s*"([^"]+)"', text_of("python/rowgrad/__main__.py"))
    return [
        *under("environment variables", variables(sources)),
        *under("environment variables of pip install", variables(text_of("pyproject.toml"))),
        *under("CMake options", cmake_options()),
        *under("python -m rowgrad", flags),
    ]
