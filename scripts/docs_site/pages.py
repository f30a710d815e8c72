"""Turns the repository's plain Markdown into Sphinx's sources.

The pages hold nothing that only Sphinx understands, so their copies get two changes. Links are
moved to where their targets lie in the site, and the first page gets the sidebar.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path

CONTENTS = "contents.md"

# Code is matched too, so that what looks like a link inside it is passed over.
CODE_OR_LINK = re.compile(
    r"^```.*?^```|`[^`]*`|\[(?P<text>[^\[\]]*)\]\((?P<path>[^\s():#]+)(?P<anchor>#[^\s()]*)?\)",
    re.MULTILINE | re.DOTALL,
)


def copy_pages(root: Path, sources: Path) -> None:
    docs = root / "docs"
    places = {page: sources / page.relative_to(docs) for page in docs.rglob("*.md")}
    places[root / "README.md"] = sources / "overview.md"
    for page, place in places.items():
        place.parent.mkdir(parents=True, exist_ok=True)
        place.write_text(with_moved_links(page, places))
    append(sources / "index.md", sidebar((sources / CONTENTS).read_text()))
    contents = sources / CONTENTS
    contents.write_text(f"---\norphan: true\n---\n{contents.read_text()}")


def with_moved_links(page: Path, places: dict[Path, Path]) -> str:
    """A link to a file that is no page becomes a download. One to a folder keeps only its text."""

    def moved(found: re.Match[str]) -> str:
        if found["path"] is None:
            return found[0]
        target = Path(os.path.normpath(page.parent / found["path"]))
        if target.is_dir():
            return found["text"]
        path = os.path.relpath(places.get(target, target), places[page].parent)
        anchor = found["anchor"] if target in places else None
        return f"[{found['text']}]({path}{anchor or ''})"

    return CODE_OR_LINK.sub(moved, page.read_text())


def sidebar(contents: str) -> str:
    """Makes a group from each section of the contents, with the pages that its list links to."""
    groups = []
    for section in re.split(r"^## ", contents, flags=re.MULTILINE)[1:]:
        links = re.findall(r"^- \[(.+?)\]\((.+?)\.md\)", section, re.MULTILINE)
        pages = [f"{title} <{'self' if page == 'index' else page}>" for title, page in links]
        groups.append(toctree(pages, ":hidden:", f":caption: {section.splitlines()[0]}"))
    return "".join(groups)


def add_subpages(parent: Path, subpages: dict[str, str]) -> None:
    """Writes reStructuredText pages into a folder named after `parent`, and lists them there."""
    folder = parent.with_suffix("")
    folder.mkdir()
    for name, text in subpages.items():
        (folder / f"{name}.rst").write_text(text)
    append(parent, toctree((f"{folder.name}/{name}" for name in subpages), ":maxdepth: 2"))


def toctree(pages: Iterable[str], *options: str) -> str:
    return "\n".join(["", "```{toctree}", *options, "", *pages, "```", ""])


def append(page: Path, text: str) -> None:
    page.write_text(page.read_text() + text)
