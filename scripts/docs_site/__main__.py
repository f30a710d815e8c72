"""Usage: python -m docs_site ROOT OUTPUT. Names every fault, and fails if there is one."""

import importlib
import shutil
import sys
import tempfile
from pathlib import Path

from sphinx.cmd.build import build_main

from . import cpp_reference, links, pages, python_reference


def build(root: Path, output: Path, work: Path) -> list[str]:
    """Builds the site even if it has faults, so that it can be looked at. Returns the faults."""
    sources, xml = work / "sources", work / "xml"
    sys.path.append(str(root / "test/interface"))
    references = {
        "python": python_reference.describe(importlib.import_module("package").describe()),
        "cpp": cpp_reference.describe(root / "include/rowgrad", xml),
    }
    problems = list(links.problems(root))
    pages.copy_pages(root, sources)
    for language, reference in references.items():
        pages.add_subpages(sources / "reference" / f"{language}.md", reference.pages)
        problems += reference.problems()

    shutil.rmtree(output, ignore_errors=True)
    options = ["--quiet", "--fail-on-warning", "--conf-dir", str(Path(__file__).parent)]
    options += ["--doctree-dir", str(work / "trees"), "-D", f"breathe_projects.rowgrad={xml}"]
    if build_main([*options, str(sources), str(output)]) != 0:
        problems.append("Sphinx gave the warnings above")
    return problems


def main() -> int:
    root, output = (Path(argument).resolve() for argument in sys.argv[1:])
    with tempfile.TemporaryDirectory() as work:
        problems = build(root, output, Path(work))
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
