"""The C++ reference: a page for each public header, from what Doxygen finds in it."""

import itertools
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from .reference import Reference

DOXYFILE = Path(__file__).with_name("Doxyfile")


def describe(headers: Path, xml: Path) -> Reference:
    """Runs Doxygen on the folder `headers`. Breathe later reads what it leaves in `xml`."""
    settings = f'{DOXYFILE.read_text()}\nINPUT = "{headers}"\nXML_OUTPUT = "{xml}"\n'
    subprocess.run(["doxygen", "-"], input=settings, text=True, check=True)
    declarations = sorted(public_declarations(xml), key=place_of)
    reference = Reference()
    for header, inside in itertools.groupby(declarations, lambda each: place_of(each)[0]):
        page = Path(header).stem
        reference.add_page(page, header)
        reference.pages[page] += f"\n{opening_comment(headers / header)}\n"
        for declaration in inside:
            add_declaration(reference, page, declaration)
    return reference


def public_declarations(xml: Path) -> list[Element]:
    """Returns all that lies outside `detail`, and the types inside it that have a public alias."""
    scopes = {
        scope.attrib["id"]: scope
        for pattern in ("namespace*.xml", "class*.xml", "struct*.xml", "union*.xml")
        for file in xml.glob(pattern)
        for scope in ElementTree.parse(file).iterfind("compounddef")
    }
    found = []
    for scope in scopes.values():
        if "detail" in name_of(scope).split("::") or scope.get("prot", "public") != "public":
            continue
        if scope.get("kind") != "namespace":
            found.append(scope)
            continue
        found += members_of(scope)
        for target in scope.iterfind("sectiondef/memberdef[@kind='typedef']/type/ref"):
            aliased = scopes.get(target.attrib["refid"])
            if aliased is not None and "::detail::" in name_of(aliased) and aliased not in found:
                found.append(aliased)
    return found


def members_of(scope: Element) -> Iterator[Element]:
    """Gives each member its full name, which not every release of Doxygen does."""
    for member in scope.findall("sectiondef/memberdef[@prot='public']") + scope.findall(
        "enumvalue"
    ):
        if member.get("kind") != "friend":
            member.set("fullname", f"{name_of(scope)}::{member.findtext('name')}")
            yield member


def name_of(declaration: Element) -> str:
    return declaration.get("fullname", declaration.findtext("compoundname", ""))


def place_of(declaration: Element) -> tuple[str, int]:
    location = declaration.findall("location")[0]
    return Path(location.attrib["file"]).name, int(location.attrib["line"])


def opening_comment(header: Path) -> str:
    lines = itertools.takewhile(lambda line: line.startswith("//"), header.read_text().splitlines())
    return "\n".join(re.sub(r"^/+ ?([@\\]file\b.*)?", "", line) for line in lines)


def add_declaration(reference: Reference, page: str, declaration: Element) -> None:
    kind, name = declaration.attrib["kind"], name_of(declaration)
    if kind == "function":
        # Breathe tells overloads apart by the types of their parameters.
        types = ("".join(each.itertext()) for each in declaration.iterfind("param/type"))
        name += f"({', '.join(types)})"
    options = (":members:", ":undoc-members:") if declaration.tag == "compounddef" else ()
    reference.add_directive(page, f"doxygen{kind}", name, *options)
    reference.names += documented_names(declaration)


def documented_names(declaration: Element) -> Iterator[tuple[str, bool]]:
    yield name_of(declaration), has_comment(declaration)
    members = list(members_of(declaration))
    commented = {signature_of(member) for member in members if has_comment(member)}
    for member in members:
        # Neither `T() = default` nor the const twin of a documented method has anything to add.
        is_defaulted = member.findtext("argsstring", "").endswith(("=default", "=delete"))
        if is_defaulted or signature_of(member) in commented and member.get("kind") == "function":
            yield name_of(member), True
        else:
            yield from documented_names(member)


def signature_of(member: Element) -> str:
    return name_of(member) + member.findtext("argsstring", "").removesuffix(" const")


def has_comment(declaration: Element) -> bool:
    parts = declaration.findall("briefdescription") + declaration.findall("detaileddescription")
    return any(text.strip() for part in parts for text in part.itertext())
