"""The public names of the C++ headers."""

from cxxheaderparser.simple import parse_file
from cxxheaderparser.types import TemplateTypeParam

from listing import ROOT, under


def name_of(declaration):
    return declaration.typename.segments[-1].name


def with_value(text, value):
    return text if value is None else f"{text} = {value.format()}"


def template(declaration):
    """Leaves out the nameless parameters, which are only conditions."""
    if declaration.template is None:
        return ""
    parameters = [
        ("class" if isinstance(each, TemplateTypeParam) else each.type.format())
        + ("... " if each.param_pack else " ")
        + each.name
        for each in declaration.template.params
        if each.name
    ]
    return f"template <{', '.join(parameters)}> "


def function(found):
    required = [each.format() for each in found.parameters if each.default is None]
    optional = [
        f"argument {index}: {each.format()}"
        for index, each in enumerate(found.parameters)
        if each.default is not None
    ]
    before = [word for word in ("static", "constexpr", "explicit") if getattr(found, word, False)]
    after = [word for word in ("const", "deleted") if getattr(found, word, False)]
    result = [] if found.return_type is None else [found.return_type.format()]
    call = f"{found.name.format()}({', '.join(required)})"
    return under(template(found) + " ".join([*before, *result, call, *after]), optional)


def enumeration(found):
    lines, number = [], 0
    for each in found.values:
        number = number if each.value is None else int(each.value.format(), 0)
        lines.append(f"{each.name} = {number}")
        number += 1
    base = "" if found.base is None else f" : {found.base.format()}"
    return under(found.typename.format() + base, lines)


def alias(found):
    return f"{template(found)}using {found.alias} = {found.type.format()}"


def record(found):
    def public(members):
        return [each for each in members if each.access == "public"]

    declaration = found.class_decl
    lines = [f"base {base.typename.format()}" for base in public(declaration.bases)]
    for index, field in enumerate(public(found.fields)):
        lines.append(
            f"field {index}: {with_value(field.type.format_decl(field.name), field.value)}"
        )
    lines += [line for method in public(found.methods) for line in function(method)]
    lines += [line for each in public(found.enums) for line in enumeration(each)]
    lines += map(alias, public(found.using_alias))
    for inner in found.classes:
        lines += record(inner) if inner.class_decl.access == "public" else []
    return under(template(declaration) + declaration.typename.format(), lines)


def namespace(found):
    lines = [line for each in found.enums for line in enumeration(each)]
    lines += [line for each in found.classes for line in record(each)]
    lines += map(alias, found.using_alias)
    lines += [line for each in found.functions for line in function(each)]
    lines += [with_value(v.type.format_decl(v.name.format()), v.value) for v in found.variables]
    for name, inner in found.namespaces.items():
        if name != "detail":
            lines += under(f"namespace {name}", namespace(inner))
            continue
        # The members of a type with a public alias are public.
        targets = " ".join(map(alias, found.using_alias))
        shown = [each for each in inner.classes if f"detail::{name_of(each.class_decl)}" in targets]
        lines += [line for each in shown for line in record(each)]
    return lines


def describe(folder=ROOT / "include/rowgrad"):
    scopes = [parse_file(header).namespace for header in sorted(folder.glob("*.hpp"))]
    lines = [line for scope in scopes for line in namespace(scope)]
    head = "namespace rowgrad"
    return [head, *(line for line in lines if line != head)]
