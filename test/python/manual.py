"""Runs the examples of a page of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Their examples need ranks, so test_torchrec_parts.py runs them.
TORCHREC_PAGES = [ROOT / "docs/sharding.md", ROOT / "docs/sharding-keyed.md"]


def run_examples(page, language="python", **names):
    """Runs them in order, as one program that starts with `names`. Returns its names at the end."""
    examples = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
    assert examples, f"{page} has no example that is marked {language}"
    for example in examples:
        exec(example, names)
    return names
