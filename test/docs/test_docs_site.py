"""Each check of `./run docs` passes on a small sound project, and fails on a planted fault."""

import re
import sys
from pathlib import Path

import pytest
from sphinx.pycode import ModuleAnalyzer

from docs_site import cpp_reference, links, python_reference
from docs_site.__main__ import build

ROOT = Path(__file__).parents[2]
# The real link check reads this file too, and would look for the toy's pages in the real manual.
DOCS = "docs"

HEADER = f"""\
// What a toy has.
namespace rowgrad {{
namespace detail {{
struct Hidden {{ int secret; }};
/// A view.
struct View {{
  int size;  ///< Its length.
}};
}}
/// An alias.
using Input = detail::View;
/// A choice.
enum class Kind {{
  first,  ///< The first.
}};
/// A toy.
class Toy {{
 public:
  Toy() = default;
  /// Its data.
  int* data();
  const int* data() const;
  int rows;  ///< Its rows.
 private:
  int hidden_;
}};
/// Plays once: see {DOCS}/guide.md for the rules.
void play(const Toy& toy);
/// Plays often.
void play(const Toy& toy, int times);
namespace limits {{
inline constexpr int most = 1;  ///< The most.
}}
}}
"""

MODULE = '''\
"""Toys, such as :class:`Toy`."""

import enum
from dataclasses import dataclass


class _Base:
    def stop(self):
        """Stops."""


class Toy(_Base):
    """A toy.

    Attributes:
        rows: Its rows.
    """

    def __init__(self):
        self.rows = 1

    @property
    def size(self):
        """Its size."""


@dataclass
class Box:
    """A box."""


class Kind(enum.Enum):
    """A choice."""

    FIRST = 0  #: The first.


def play():
    """Plays."""
'''

LISTING = """\
module toys
  class Box
  class Kind
    FIRST = 0
  class Toy
    base Base
    def __init__()
      argument 0: rows = 1
    attribute rows
    attribute size
    def stop()
  def play()
""".splitlines()

FILES = {
    "README.md": f"# Toys\n\n[Rules]({DOCS}/guide.md#the-rules) and [a folder](include).\n",
    f"{DOCS}/index.md": "# Start\n\n[Far](https://example.invalid/x), `[code](nothing.md)`.\n",
    f"{DOCS}/guide.md": "# Guide\n\n## The `rules`\n\n[Up](#guide), [a file](../toys.py).\n",
    f"{DOCS}/contents.md": "# Contents\n\n## All\n\n- [Start](index.md)\n- [Guide](guide.md)\n"
    "- [Toys](../README.md)\n- [Python](reference/python.md)\n- [C++](reference/cpp.md)\n",
    f"{DOCS}/reference/python.md": "# Python\n",
    f"{DOCS}/reference/cpp.md": "# C++\n",
    "include/rowgrad/toy.hpp": HEADER,
    "toys.py": MODULE,
    "test/interface/package.py": f"def describe():\n    return {LISTING}\n",
}


@pytest.fixture
def root(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    monkeypatch.syspath_prepend(folder)
    yield folder
    for name in ("toys", "package"):
        sys.modules.pop(name, None)
    ModuleAnalyzer.cache.clear()


def replace(file, old, new=""):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_a_sound_project_builds(root, tmp_path):
    site = tmp_path / "site"
    assert build(root, site, tmp_path) == []
    assert 'href="guide.html#the-rules"' in (site / "overview.html").read_text()
    cpp = (site / "reference/cpp/toy.html").read_text()
    assert all(text in cpp for text in ("Plays often.", "Its length.", "What a toy has."))
    assert 'internal" href="../../guide.html"><span class="doc">' in cpp
    assert "Hidden" not in cpp and "hidden_" not in cpp
    python = (site / "reference/python/toys.html").read_text()
    assert all(text in python for text in ("Stops.", "Its rows.", "Its size.", "The first."))


def test_the_build_reports_every_kind_of_fault(root, tmp_path, capsys):
    replace(root / "toys.py", ":class:`Toy`", ":class:`Gone`")
    (root / DOCS / "unlisted.md").write_text("# Not in the contents\n")
    (root / "notes.md").write_text("[Gone](gone.md)\n")
    replace(root / "toys.py", '"""Plays."""', "pass")
    replace(root / "include/rowgrad/toy.hpp", "/// An alias.")
    assert build(root, tmp_path / "site", tmp_path) == [
        "notes.md: the link to gone.md is broken: there is no such file",
        "toys.play is public, but not documented",
        "rowgrad::Input is public, but not documented",
        "Sphinx gave the warnings above",
    ]
    warnings = capsys.readouterr().err
    assert "unlisted.md" in warnings and "Gone is not in the reference" in warnings


@pytest.mark.parametrize(
    ("file", "text", "fault"),
    [
        (f"{DOCS}/guide.md", "[x](gone.md)", "no such file"),
        (f"{DOCS}/guide.md", "[two\nlines](index.md#gone)", "no such heading"),
        (f"{DOCS}/guide.md", "[x](#gone)", "no such heading"),
        (f"{DOCS}/guide.md", "| a |\n|---|\n| [x](../gone.cpp) |", "no such file"),
        (f"{DOCS}/guide.md", "![x](gone.png)", "no such file"),
        (f"{DOCS}/guide.md", "[x](../..)", "leaves the repository"),
        ("README.md", "[x](guide.md)", "no such file"),
        ("include/rowgrad/toy.hpp", f"// See {DOCS}/gone.md.", "no such file"),
        ("toys.py", f"# See {DOCS}/guide.md#gone.", "no such heading"),
    ],
)
def test_a_broken_link_is_found(root, file, text, fault):
    (root / file).write_text(f"{FILES[file]}\n{text}\n")
    (problem,) = links.problems(root)
    assert problem.startswith(f"{file}: ") and fault in problem


@pytest.mark.parametrize(
    ("comment", "name"),
    [
        ("/// A toy.", "Toy"),
        ("///< Its rows.", "Toy::rows"),
        ("/// Its data.", "Toy::data"),
        ("/// Plays often.", "play"),
        ("/// A choice.", "Kind"),
        ("///< The first.", "Kind::first"),
        ("///< The most.", "limits::most"),
        ("///< Its length.", "detail::View::size"),
    ],
)
def test_an_undocumented_cpp_name_is_found(root, tmp_path, comment, name):
    replace(root / "include/rowgrad/toy.hpp", comment, "// An ordinary comment.")
    problems = cpp_reference.describe(root / "include/rowgrad", tmp_path / "xml").problems()
    assert set(problems) == {f"rowgrad::{name} is public, but not documented"}


@pytest.mark.parametrize(
    ("text", "instead", "name"),
    [
        ('"""Toys, such as :class:`Toy`."""', "", "toys"),
        ('"""A box."""', "pass", "toys.Box"),
        ('"""A choice."""', "", "toys.Kind"),
        ('"""Stops."""', "pass", "toys.Toy.stop"),
        ('"""Its size."""', "pass", "toys.Toy.size"),
        ("rows: Its rows.", "other: Something else.", "toys.Toy.rows"),
        ("#: The first.", "", "toys.Kind.FIRST"),
    ],
)
def test_an_undocumented_python_name_is_found(root, text, instead, name):
    replace(root / "toys.py", text, instead)
    problems = python_reference.describe(LISTING).problems()
    assert problems == [f"{name} is public, but not documented"]


def test_doxygen_sees_every_promised_cpp_name(tmp_path):
    found = cpp_reference.describe(ROOT / "include/rowgrad", tmp_path / "xml")
    seen = {name.rpartition("::")[2] for name, _ in found.names}
    listing = (ROOT / "test/interface/headers.txt").read_text()
    listing = re.sub(r"^ *(argument|base|namespace) .*|template <.*?> ", "", listing, flags=re.M)
    # A name is the last word before its parameters, its value or its underlying type.
    name = re.compile(r"(operator\(\)|operator\[\]|\w+)(?:\(|\)\(| = | : |$)")
    promised = {name.search(line)[1] for line in listing.splitlines() if line}
    assert len(promised) > 200 and promised <= seen
