"""Finds broken links without using the network.

Links are judged as they are read in the repository: a path is relative to its page, and an anchor
is the one that GitHub makes from a heading.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt
from markdown_it.token import Token

# How a comment, a docstring or a message names a page: by its path from the repository's root.
MENTION = re.compile(r"(?<![\w/.-])docs/[\w/-]+\.md(?:#[\w-]+)?")


def problems(root: Path) -> Iterator[str]:
    """Yields a line for each broken link in a Markdown file, and each broken mention anywhere."""
    for file in files_under(root):
        text = file.read_text(errors="replace")
        targets = [(root, mention) for mention in MENTION.findall(text)]
        if file.suffix == ".md":
            targets += [(file.parent, link) for link in links_in(text)]
        for folder, target in dict.fromkeys(targets):
            if fault := fault_of(target, file, folder, root):
                yield f"{file.relative_to(root)}: the link to {target} is broken: {fault}"


def files_under(root: Path) -> Iterator[Path]:
    """Leaves out what is built or hidden, except for CI's scripts."""
    for folder, inner, names in os.walk(root):
        is_top = Path(folder) == root
        inner[:] = sorted(
            name
            for name in inner
            if (name == ".ci" or not name.startswith((".", "__pycache__")))
            and not (is_top and name.startswith(("build", "dist")))
        )
        yield from (Path(folder, name) for name in sorted(names))


def fault_of(target: str, source: Path, folder: Path, root: Path) -> str | None:
    address = urlsplit(target)
    if address.scheme or address.netloc:
        return None
    path = Path(os.path.normpath(folder / unquote(address.path))) if address.path else source
    if not path.is_relative_to(root):
        return "it leaves the repository"
    if not path.exists():
        return "there is no such file"
    if address.fragment and path.suffix == ".md":
        if unquote(address.fragment) not in anchors_in(path.read_text()):
            return "the page has no such heading"
    return None


@cache
def tokens_of(text: str) -> list[Token]:
    return MarkdownIt("commonmark").enable("table").parse(text)


def links_in(text: str) -> Iterator[str]:
    for token in tokens_of(text):
        for inner in token.children or ():
            if inner.type in ("link_open", "image"):
                yield str(inner.attrGet("href") or inner.attrGet("src") or "")


def anchors_in(text: str) -> set[str]:
    """A heading that repeats gets the suffixes -1, -2 and so on."""
    tokens = tokens_of(text)
    counts = Counter(
        anchor_of(tokens[index + 1])
        for index, token in enumerate(tokens)
        if token.type == "heading_open"
    )
    return set(counts) | {f"{name}-{n}" for name, count in counts.items() for n in range(1, count)}


def anchor_of(heading: Token) -> str:
    parts = heading.children or ()
    title = "".join(part.content for part in parts if part.type in ("text", "code_inline"))
    return re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
