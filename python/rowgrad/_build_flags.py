"""What another extension needs to compile against the C++ library in this package."""

from pathlib import Path

from . import _core
from ._errors import Error


def _installed(part: str) -> Path:
    # An editable install keeps the compiled part away from this file.
    path = Path(_core.__file__).resolve().parent / part
    if not path.is_dir():
        raise Error(f"'{path}' is missing; it comes with `pip install`")
    return path


def _gpu_platforms() -> list[str]:
    folder = _installed("lib")
    return [name for name in ("cuda", "hip") if (folder / f"librowgrad_{name}.so").exists()]


def get_include() -> str:
    """Returns the folder that holds ``rowgrad/rowgrad.hpp``, for building a C++ extension.

    ``python -m rowgrad --cflags --libs`` prints all the flags that such a build needs.

    Raises:
        Error: The package was not installed with its headers.
    """
    return str(_installed("include"))


def cmake_dir() -> str:
    return str(_installed("lib/cmake/rowgrad"))


def compile_flags() -> list[str]:
    flags = [f"-I{get_include()}"]
    if "hip" in _gpu_platforms():
        # Without it HIP's headers do not compile under a plain C++ compiler.
        flags.append("-D__HIP_PLATFORM_AMD__=1")
    return flags


def link_flags() -> list[str]:
    folder = _installed("lib")
    # A program names no symbol of these: loading one is what adds its kernels.
    gpus = [
        f"-Wl,--push-state,--no-as-needed,-lrowgrad_{name},--pop-state" for name in _gpu_platforms()
    ]
    return [f"-L{folder}", f"-Wl,-rpath,{folder}", *gpus, "-lrowgrad"]
