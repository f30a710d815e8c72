"""The public interface is the listed one. The command's part is a test of the C++ build."""

import re
import shutil

import pytest

import headers
import package
import switches
from listing import ROOT, complaint, entries, listed
from rowgrad import _core, optim

BROKEN, GROWN = "have been removed or changed", "run `./run interface`"


@pytest.mark.parametrize("part", [headers, package, switches], ids=lambda part: part.__name__)
def test_the_interface_is_as_listed(part):
    if text := complaint(listed(part.__name__), part.describe()):
        pytest.fail(text, pytrace=False)


def test_each_number_of_an_optimizer_is_in_the_list_that_validates_it():
    text = "\n".join(entries(headers.describe()))
    assert re.findall(r"struct Optimizer > field \d+: float (\w+)", text) == _core.setting_names


@pytest.mark.parametrize(
    ("header", "old", "new", "verdict"),
    [
        ("optimizer", "  sgd,", "  first,\n  sgd,", BROKEN),
        ("optimizer", "eps = 1e-8f", "eps = 1e-7f", BROKEN),
        ("step", "  int64_t ids = 0;", "  int64_t more = 0;\n  int64_t ids = 0;", BROKEN),
        ("types", "int64_t row_stride = 0;", "int64_t stride = 0;", BROKEN),
        ("tables", "int64_t max_width() const;", "", BROKEN),
        ("forward", "const Output& output)", "const Output& output, int more)", BROKEN),
        ("limits", "batches = 64", "batches = 32", BROKEN),
        ("tables", "  sequence,\n", "  sequence,\n  last,\n", GROWN),
        ("context", "};\n\n}  // namespace", "  int more = 0;\n};\n\n}  // namespace", GROWN),
        ("forward", "const Output& output)", "const Output& output, int more = 0)", GROWN),
    ],
)
def test_a_change_to_a_header_is_noticed(tmp_path, header, old, new, verdict):
    path = shutil.copy(ROOT / f"include/rowgrad/{header}.hpp", tmp_path / "only.hpp")
    before = headers.describe(tmp_path)
    path.write_text(path.read_text().replace(old, new))
    assert verdict in complaint(before, headers.describe(tmp_path))


@pytest.mark.parametrize(
    ("changed", "verdict"),
    [
        (lambda self, parameters, lr=1, *, seed=0: None, BROKEN),
        (lambda self, params, lr=2, *, seed=0: None, BROKEN),
        (lambda self, params, *, lr=1, seed=0: None, BROKEN),
        (lambda self, params, more=0, lr=1, *, seed=0: None, BROKEN),
        (lambda self, params, lr=1, *, more, seed=0: None, BROKEN),
        (lambda self, params, lr=1, more=0, *, other=0, seed=0: None, GROWN),
    ],
)
def test_a_change_to_a_signature_is_noticed(monkeypatch, changed, verdict):
    monkeypatch.setattr(optim.SGD, "__init__", lambda self, params, lr=1, *, seed=0: None)
    before = package.describe("rowgrad.optim")
    monkeypatch.setattr(optim.SGD, "__init__", changed)
    assert verdict in complaint(before, package.describe("rowgrad.optim"))


@pytest.mark.parametrize(
    ("changed", "verdict"),
    [
        (lambda ids, offsets=None, weights=None: None, GROWN),
        (lambda ids, starts=None, weights=None: None, BROKEN),
        (lambda ids, weights=None, offsets=None: None, BROKEN),
        (lambda ids, offsets=None, weights=1: None, BROKEN),
        (lambda ids, *, offsets=None, weights=None: None, BROKEN),
        (lambda ids, offsets, weights: None, BROKEN),
    ],
)
def test_a_required_argument_may_gain_a_default(changed, verdict):
    before = package.function("call", lambda ids, offsets, weights=None: None)
    assert verdict in complaint(before, package.function("call", changed))
