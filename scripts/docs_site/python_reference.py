"""The Python reference: a page for each public module, from its docstrings."""

import importlib
import inspect
import re
from collections.abc import Iterable

from sphinx.pycode import ModuleAnalyzer

from .reference import Reference

# A line of test/interface's listing that names something. Its indent says what the name belongs to.
LISTED = re.compile(
    r"(?P<indent> *)(?:(?:module|class|def|attribute) )?(?P<name>[\w.]+)(?:$|\(| =)"
)
ATTRIBUTES = re.compile(r"^(?:Attributes|Args):\n((?:(?: .*)?\n?)*)", re.MULTILINE)


def describe(listing: Iterable[str]) -> Reference:
    """Takes the public names as test/interface/package.py lists them."""
    reference = Reference()
    for module_name, names in public_names(listing).items():
        module = importlib.import_module(module_name)
        reference.add_page(module_name, module_name)
        reference.add_directive(module_name, "automodule", module_name)
        reference.names.append((module_name, bool(module.__doc__)))
        for name, members in names.items():
            value, full_name = getattr(module, name), f"{module_name}.{name}"
            if inspect.isclass(value):
                add_class(reference, module_name, full_name, value, members)
            elif callable(value):
                reference.add_directive(module_name, "autofunction", name)
                reference.names.append((full_name, bool(value.__doc__)))
            else:
                reference.add_directive(module_name, "autodata", name)
                is_documented = name == "__version__" or has_comment(module_name, "", name)
                reference.names.append((full_name, is_documented))
    return reference


def public_names(listing: Iterable[str]) -> dict[str, dict[str, list[str]]]:
    """Returns each module's names, and for each of those its members."""
    modules: dict[str, dict[str, list[str]]] = {}
    for found in filter(None, map(LISTED.match, listing)):
        depth, name = len(found["indent"]) // 2, found["name"]
        if depth == 0:
            names = modules[name] = {}
        elif depth == 1:
            members = names[name] = []
        elif name not in ("__init__", "__new__"):  # the class's docstring covers these
            members.append(name)
    return modules


def add_class(reference: Reference, page: str, name: str, kind: type, members: list[str]) -> None:
    # A dataclass or a named tuple without a docstring is given its signature for one.
    docstring = inspect.cleandoc(kind.__doc__ or "")
    reference.names.append(
        (name, bool(docstring) and not docstring.startswith(f"{kind.__name__}("))
    )
    described = re.findall(r"^    (\w+)(?: \(.*\))?:", "".join(ATTRIBUTES.findall(docstring)), re.M)
    shown = [member for member in members if has_own_text(kind, member)]
    reference.names += [(f"{name}.{each}", each in shown or each in described) for each in members]
    reference.add_directive(page, "autoclass", name.rpartition(".")[2])
    for member in shown:
        reference.add_directive(page, directive_for(kind, member), member, depth=1)


def directive_for(kind: type, name: str) -> str:
    member = getattr(kind, name, None)
    if isinstance(member, property):
        return "autoproperty"
    return "automethod" if inspect.isroutine(member) else "autoattribute"


def has_own_text(kind: type, name: str) -> bool:
    """Whether a member has a docstring, which it may inherit, or a `#:` comment."""
    ours = [each for each in kind.__mro__ if package_of(each) == package_of(kind)]
    if any(has_comment(each.__module__, each.__qualname__, name) for each in ours):
        return True
    versions = (inspect.getattr_static(each, name, None) for each in kind.__mro__)
    return any(
        each.__doc__ for each in versions if inspect.isroutine(each) or isinstance(each, property)
    )


def has_comment(module: str, scope: str, name: str) -> bool:
    return (scope, name) in ModuleAnalyzer.for_module(module).find_attr_docs()


def package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]
