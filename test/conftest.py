"""What the Python tests share: the devices, and skipping what a machine cannot run.

Many tests are repeated for each *route* by which a table's gradient can reach its step:

    "fused" or "own"          the module has its own optimizer, and steps during backward
    "deferred" or "outside"   backward queues the gradient for an optimizer from rowgrad.optim
    "combined"                the same, with that optimizer inside rowgrad.optim.Combined
    "dense" or "sparse"       backward builds `weight.grad`, as torch's modules do
"""

import importlib.util
import os

import pytest
import torch

OPTIONAL = {"cxxheaderparser", "fbgemm_gpu", "hypothesis", "torchrec", "transformers"}
OPTIONAL |= {"lightning", "onnx", "onnxruntime", "onnxscript", "opacus", "safetensors"}
IS_EMULATED = bool(os.environ.get("EMUGPU_CMAKE_ARGS"))

if importlib.util.find_spec("hypothesis"):
    import hypothesis

    hypothesis.settings.register_profile(
        "quick",
        derandomize=True,
        deadline=None,
        max_examples=40,
        # A test's examples share its device, and an emulated one is slow.
        suppress_health_check=["function_scoped_fixture", "too_slow"],
    )
    hypothesis.settings.load_profile("quick")


class SkippableModule(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            missing = getattr(error.__cause__, "name", None) or ""
            if missing.partition(".")[0] in OPTIONAL:
                pytest.skip(f"{missing} is not installed", allow_module_level=True)
            raise
        except OSError as error:
            if "fbgemm" in str(error):  # its CUDA build, on a machine with no driver
                pytest.skip(f"FBGEMM does not load: {error}", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return SkippableModule.from_parent(parent, path=module_path)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture(autouse=True)
def fresh_torch():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs the test on each device, as torch's default one."""
    if request.param == "cpu":
        yield "cpu"
        return
    with torch.device(request.param):
        yield request.param
    torch.cuda.synchronize()


@pytest.fixture
def needs_vendor_libraries(device):
    """For matrix products and for Inductor's kernels."""
    if device != "cpu" and IS_EMULATED:
        pytest.skip("the emulator has no cuBLAS or Triton")


@pytest.fixture
def path(tmp_path):
    """A place for tables in files, where there is no folder yet."""
    return tmp_path / "tables"


@pytest.fixture
def small_chunks(monkeypatch):
    """Has even a small table's file filled or copied in several chunks."""
    monkeypatch.setattr("rowgrad._on_disk._files.CHUNK_BYTES", 1000)
