"""The manual's Python examples run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These need ranks, so test_torchrec_parts.py runs them.
PAGES.remove(ROOT / "docs/sharding.md")
PAGES.remove(ROOT / "docs/sharding-keyed.md")


@pytest.mark.parametrize(
    "page", [each for each in PAGES if "```python" in each.read_text()], ids=lambda page: page.name
)
def test_the_examples_run(page, monkeypatch, tmp_path):
    examples = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    assert examples
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in examples:
        exec(example, names)
