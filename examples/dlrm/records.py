"""The fields of a delimited text file, as people and their programs save one."""

import codecs
import csv
import gzip
import io
import itertools
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .progress import Progress

_SEPARATORS = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_NOT_TEXT = "it is not UTF-8 text; unpack the file, or save it as CSV in UTF-8"


class DataError(Exception):
    """A file that cannot be read as the data that it should hold."""


class Record(NamedTuple):
    line: int
    fields: list[str]
    separator: str  # its name, for messages


def read_records(path: Path) -> Iterator[Record]:
    """Yields each line that is not blank, as stripped fields. The first decides the separator."""
    lines = _lines(path)
    opening = []
    for line in lines:
        opening.append(line)
        if line.strip():
            break
    separator = max(_SEPARATORS, key="".join(opening[-1:]).count)
    if opening and opening[-1].strip("\n") == f"sep={separator}":  # a hint for Excel
        opening[-1] = "\n"
    reader = csv.reader(
        itertools.chain(opening, lines), delimiter=separator, skipinitialspace=True, strict=True
    )
    read = 0
    try:
        for fields in reader:
            if any(stripped := [field.strip() for field in fields]):
                yield Record(read + 1, stripped, _SEPARATORS[separator])
            read = reader.line_num
    except csv.Error as error:
        raise DataError(f"{path}, line {read + 1}: a quote is out of place: {error}") from None


def _lines(path: Path) -> Iterator[str]:
    """The file may be compressed, or a pipe. UTF-16 needs its byte order mark."""
    with open(path, "rb") as file, Progress("reading", size := os.path.getsize(path)) as progress:
        data = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        number = 0
        try:
            is_wide = data.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = io.TextIOWrapper(data, "utf-16" if is_wide else "utf-8", "surrogateescape")
            for number, line in enumerate(text, 1):
                if number % 4096 == 0 and file.seekable():
                    progress.show(file.tell())
                if _UNDECODED.search(line):
                    raise DataError(f"{path}, line {number}: {_NOT_TEXT}")
                yield line.removeprefix("\ufeff")  # files that were joined have several
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise DataError(f"{path}, line {number + 1}: damaged gzip data: {error}") from None
        except UnicodeError as error:
            raise DataError(f"{path}, line {number + 1}: damaged UTF-16: {error}") from None
        progress.show(size)
