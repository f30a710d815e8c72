"""The public names of the Python package, without annotations, whose text varies with Python."""

import ast
import enum
import importlib
import inspect
import pkgutil
import textwrap
from inspect import Parameter

from listing import under

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
SPECIAL = ("__init__", "__call__", "__getitem__", "__iter__", "__len__")


def is_ours(thing):
    return thing.__module__.partition(".")[0] == "rowgrad"


def text_of(value):
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    return value.__qualname__ if inspect.isroutine(value) else repr(value)


def function(name, found):
    required, optional = [], []
    for index, each in enumerate(p for p in parameters(found) if p.name not in ("self", "cls")):
        place = f"argument {index}" if each.kind in POSITIONAL else "keyword"
        if each.default is not Parameter.empty:
            optional.append(f"{place}: {each.name} = {text_of(each.default)}")
        elif each.kind is Parameter.KEYWORD_ONLY:
            required.append(f"{each.name}=")
        elif each.kind in POSITIONAL:
            required.append(each.name)
        else:
            required.append("*..." if each.kind is Parameter.VAR_POSITIONAL else "**...")
    return under(f"def {name}({', '.join(required)})", optional)


def parameters(found):
    return inspect.signature(found).parameters.values()


def attributes(kind):
    """Those that its methods set, or that it only declares."""
    tree = ast.parse(
        "".join(textwrap.dedent(inspect.getsource(each)) for each in own_functions(kind))
    )
    assigned = {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    }
    return assigned | set(inspect.get_annotations(kind))


def own_functions(kind):
    """Leaves out those that a decorator such as dataclass has made."""
    found = [inspect.unwrap(each) for each in vars(kind).values() if inspect.isfunction(each)]
    return [each for each in found if is_ours(each) and each.__code__.co_filename.endswith(".py")]


def members(kind):
    if issubclass(kind, enum.Enum):
        return [f"{name} = {each.value!r}" for name, each in kind.__members__.items()]
    if issubclass(kind, tuple):
        return function("__new__", kind)
    ours = [each for each in kind.__mro__ if is_ours(each)]
    bases = [base for each in ours for base in each.__bases__ if base is not object]
    lines = sorted({f"base {base.__name__}" for base in bases if is_known(base)})
    for name in sorted({name for each in ours for name in (*vars(each), *attributes(each))}):
        if name in SPECIAL or not name.startswith("_"):
            found = getattr(kind, name, None)
            lines += function(name, found) if inspect.isroutine(found) else [f"attribute {name}"]
    return lines


def is_known(base):
    """Whether a user can name it."""
    return not is_ours(base) or "._" not in f"{base.__module__}.{base.__name__}"


def module(found):
    assert hasattr(found, "__all__"), f"{found.__name__} must name what is public in __all__"
    lines = ["attribute __version__"] if "__version__" in vars(found) else []
    for name in sorted(found.__all__):
        value = getattr(found, name)
        if inspect.isclass(value) and value.__name__ != name:
            lines.append(f"{name} = {value.__name__}")
        elif inspect.isclass(value):
            lines += under(f"class {name}", members(value))
        elif callable(value):
            lines += function(name, value)
        elif not inspect.ismodule(value):
            lines.append(f"{name} = {text_of(value)}")
    lines = under(f"module {found.__name__}", lines)
    for inner in pkgutil.iter_modules(getattr(found, "__path__", [])):
        if not inner.name.startswith("_"):
            lines += describe(f"{found.__name__}.{inner.name}")
    return lines


def describe(name="rowgrad"):
    return module(importlib.import_module(name))
