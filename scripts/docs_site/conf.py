"""Sphinx's settings. Nothing here may use the network."""

import builtins

from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util.logging import getLogger

from docs_site.links import MENTION

project = "rowgrad"
extensions = ["breathe", "myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

html_theme = "furo"
html_title = "rowgrad"
html_copy_source = False
html_show_copyright = False

myst_heading_anchors = 6
highlight_language = "none"

# Docstrings mark code with single backticks, as the pages and the headers do.
default_role = "literal"
add_module_names = False
autodoc_member_order = "groupwise"
autodoc_preserve_defaults = True
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"
maximum_signature_line_length = 90

breathe_default_project = "rowgrad"
breathe_show_enumvalue_initializer = False


def link_mentioned_pages(app: Sphinx, tree: nodes.document) -> None:
    """Makes a link wherever a docstring or a header's comment names a page of the manual."""
    if not app.env.docname.startswith("reference/"):
        return
    for text in list(tree.findall(nodes.Text)):
        if isinstance(text.parent, nodes.paragraph) and (mentions := MENTION.findall(text)):
            first, *rest = MENTION.split(text)
            parts: list[nodes.Node] = [nodes.Text(first)]
            for mention, after in zip(mentions, rest, strict=True):
                page = mention.removeprefix("docs").partition(".md")[0]
                link = pending_xref(refdomain="std", reftype="doc", reftarget=page, refwarn=True)
                link += nodes.inline(text=mention)
                link["refexplicit"] = False
                parts += [link, nodes.Text(after)]
            text.parent.replace(text, parts)


def warn_of_unknown_name(
    app: Sphinx, environment: BuildEnvironment, link: pending_xref, text: nodes.TextElement
) -> None:
    """Fails a role such as :class: that finds nothing, unless it names another library's object."""
    is_role = link.get("refdomain") == "py" and isinstance(text, nodes.literal)
    first = link["reftarget"].partition(".")[0]
    if is_role and first not in ("torch", "torchrec", "fbgemm_gpu", *vars(builtins)):
        getLogger(__name__).warning(f"{link['reftarget']} is not in the reference", location=link)


def setup(app: Sphinx) -> None:
    app.connect("missing-reference", warn_of_unknown_name, priority=1000)
    app.connect("doctree-read", link_mentioned_pages)
