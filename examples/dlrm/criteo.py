"""Criteo's format: a label, 13 counts and 26 categories, under a header line or none."""

import re
from collections.abc import Iterator
from pathlib import Path

from .records import DataError, Record, read_records

COUNTS = 13
CATEGORIES = 26

_FEATURES = [f"i{n + 1}" for n in range(COUNTS)] + [f"c{n + 1}" for n in range(CATEGORIES)]
_ROW_NUMBERS = ("", "id", "index", "unnamed: 0")  # as Kaggle and pandas name them
_MISSING = ("na", "nan", "n/a", "#n/a", "<na>", "null", "none", r"\n")
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?")
_FIELDS = [
    ("[01]", "0 or 1"),
    *[("(?:-?[0-9]{1,20})?", "an integer or empty")] * COUNTS,
    *[("[0-9a-fA-F]*", "hexadecimal or empty")] * CATEGORIES,
]
_LINE = re.compile("\0".join(pattern for pattern, _ in _FIELDS))
_UNLABELLED = (
    "it has no label, like Criteo's test file; give a file with labels, such as train.txt, whose "
    "last tenth is held out for scoring"
)


def read_fields(path: Path) -> Iterator[list[str]]:
    """Each example's 40 fields, spelled as in Criteo's own files."""
    header, columns, is_first = None, [*range(len(_FIELDS))], True
    for record in read_records(path):
        try:
            if is_first and _is_header(record.fields):
                header, columns = record.fields, _columns_of(record.fields)
            elif is_first and len(record.fields) == len(_FEATURES):
                raise ValueError(f"with {len(_FEATURES)} fields, {_UNLABELLED}")
            elif record.fields != header:  # files that were joined repeat it
                yield _example_in(record, columns, len(header or columns))
        except ValueError as error:
            raise DataError(f"{path}, line {record.line}: {error}") from None
        is_first = False


def _is_header(fields: list[str]) -> bool:
    names = fields[1:] if fields[0] == "" else fields
    # pandas numbers the columns that have no names, which would pass for an example.
    is_numbered = names == [str(column) for column in range(len(names))]
    is_named = all(names[: len(_FEATURES)]) and not any(map(_NUMBER.fullmatch, names))
    return len(names) >= len(_FEATURES) and (is_numbered or is_named)


def _columns_of(header: list[str]) -> list[int]:
    """Finds the 40 columns: by name where the names are Criteo's, and otherwise by position."""
    names = [name.lower() for name in header]
    columns = [column for column, name in enumerate(names) if name not in _ROW_NUMBERS]
    if len(missing := [name for name in _FEATURES if name not in names]) == 1:
        raise ValueError(f"the header lacks the column {missing[0].upper()}")
    if len(columns) == len(_FEATURES):
        raise ValueError(f"by its header, {_UNLABELLED}")
    if not missing:
        features = [names.index(name) for name in _FEATURES]
        others = [column for column in columns if column not in features]
        columns = ([names.index("label")] if "label" in names else others) + features
    if len(columns) != len(_FIELDS):
        raise ValueError(
            f"the header has {len(columns)} columns, not {len(_FIELDS)}; name those to read Label, "
            f"I1 to I{COUNTS} and C1 to C{CATEGORIES}"
        )
    return columns


def _example_in(record: Record, columns: list[int], width: int) -> list[str]:
    if len(record.fields) != width and record.fields[width:] != [""]:  # a closing separator
        raise ValueError(
            f"expected {width} {record.separator}-separated fields, but found {len(record.fields)}"
        )
    fields = [record.fields[column] for column in columns]
    if _LINE.fullmatch("\0".join(fields)):
        return fields
    plain = [_respelled(text, position > COUNTS) for position, text in enumerate(fields)]
    for column, text, (pattern, expected) in zip(columns, plain, _FIELDS, strict=True):
        if not re.fullmatch(pattern, text):
            found = record.fields[column][:40]
            raise ValueError(f"field {column + 1} is {found!r}, but must be {expected}")
    return plain


def _respelled(text: str, is_category: bool) -> str:
    """pandas writes 505.0 in a column that has gaps, and other tools write a word in each gap."""
    if text.lower() in _MISSING:
        return ""
    if is_category:
        return text.removesuffix(".0")
    return str(int(float(text))) if _NUMBER.fullmatch(text) and float(text).is_integer() else text
