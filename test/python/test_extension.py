"""Other people's extensions, built against the C++ library in the installed package."""

import ctypes
import importlib.metadata
import importlib.util
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.utils.cpp_extension

import rowgrad

ROOT = Path(__file__).resolve().parents[2]

pytestmark = pytest.mark.skipif(
    Path(rowgrad.__file__).resolve().is_relative_to(ROOT / "python"),
    reason="only an installed package holds the headers and the library",
)

EXTENSION = """
#include <rowgrad/rowgrad.hpp>

extern "C" void pool(const float* weights, int64_t rows, int64_t width, const int64_t* ids,
                     int64_t count, float* sum) {
  using namespace rowgrad;
  const Context context;
  const Tables tables(context, {{rows, width}}, {{0, Pooling::sum}});
  const int64_t offsets[] = {0, count};
  forward(context, tables, ConstWeights(weights, rows * width),
          Batch{Indices(ids, count), Indices(offsets, 2)}, Output(sum, width));
}
"""


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def ask(*options):
    return run(sys.executable, "-m", "rowgrad", *options)


def test_version_is_that_of_the_library():
    assert importlib.metadata.version("rowgrad") == rowgrad.__version__


def test_each_option_prints_a_line():
    cflags, libs, cmake_dir = ask("--cflags", "--libs", "--cmake-dir").splitlines()
    assert Path(rowgrad.get_include(), "rowgrad/rowgrad.hpp").is_file()
    assert f"-I{rowgrad.get_include()}" in shlex.split(cflags)
    has_hip = importlib.util.find_spec("rowgrad._hip") is not None
    assert ("-D__HIP_PLATFORM_AMD__=1" in shlex.split(cflags)) == has_hip
    assert "-lrowgrad" in shlex.split(libs)
    assert Path(cmake_dir, "rowgradConfig.cmake").is_file()


def test_no_option_is_an_error():
    result = subprocess.run([sys.executable, "-m", "rowgrad"], capture_output=True, text=True)
    assert result.returncode == 2
    assert "give at least one of --cflags" in result.stderr


def test_jit_extension(tmp_path):
    source = tmp_path / "pool.cpp"
    source.write_text(EXTENSION)
    path = torch.utils.cpp_extension.load(
        "pool",
        [str(source)],
        extra_cflags=[ask("--cflags").strip()],
        extra_ldflags=[ask("--libs").strip()],
        build_directory=str(tmp_path),
        is_python_module=False,
    )
    pool = ctypes.CDLL(path).pool
    pool.argtypes = [ctypes.c_int64] * 6
    weights, ids, result = torch.randn(10, 8), torch.tensor([3, 7]), torch.zeros(8)
    pool(weights.data_ptr(), *weights.shape, ids.data_ptr(), len(ids), result.data_ptr())
    assert torch.equal(result, weights[3] + weights[7])


def test_cmake_project(tmp_path):
    package = f"-Drowgrad_DIR={ask('--cmake-dir').strip()}"
    run("cmake", "-GNinja", "-S", ROOT / "examples/quickstart", "-B", tmp_path, package)
    run("cmake", "--build", tmp_path)
    assert run(tmp_path / "quickstart") == "outputs 1.00 and 1.00\n"
