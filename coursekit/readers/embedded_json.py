"""Finding JSON objects in a file, which may also hold a prompt, a Markdown fence or other output."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic_core import from_json

from coursekit.readers.record import Record

_START = re.compile(r'^[ \t]*(?:[\[,]\s{0,200})?(?=\{\s{0,200}")', re.MULTILINE)
_NEXT = re.compile(r'[\s,]{0,200}(?=\{\s{0,200}")')
# Each failure costs a pass over the text, and a log of another kind may have many lines that start like JSON.
_MAX_FAILURES = 20


@dataclass(frozen=True)
class Document:
    """A JSON object, and where it stands. One that is not `whole` has only the fields before its damage."""

    fields: dict[str, Any]
    line: int
    start: int
    end: int
    whole: bool = True


class JsonReader(NamedTuple):
    recognises: Callable[[dict[str, Any]], bool]
    read: Callable[[Sequence[Document], str], list[Record]]


def take_json(text: str, readers: Collection[JsonReader], source: str, first_line: int) -> tuple[list[Record], str]:
    """The records of the objects that a reader knows, and the text with blank lines in their place."""
    claimed: dict[JsonReader, list[Document]] = {}
    rest, position = [], 0
    for document in _documents(text, first_line):
        if reader := next((reader for reader in readers if reader.recognises(document.fields)), None):
            claimed.setdefault(reader, []).append(document)
            rest += [text[position : document.start], "\n" * text.count("\n", document.start, document.end)]
            position = document.end
    records = [record for reader, found in claimed.items() for record in reader.read(found, source)]
    return records, "".join([*rest, text[position:]])


def _documents(text: str, line: int) -> Iterator[Document]:
    decoder = json.JSONDecoder(strict=False)
    position = counted = failures = 0
    while failures < _MAX_FAILURES and (found := _NEXT.match(text, position) or _START.search(text, position)):
        start = found.end()
        line, counted = line + text.count("\n", counted, start), start
        try:
            fields, position = decoder.raw_decode(text, start)
            yield Document(fields, line, start, position)
        except (ValueError, RecursionError) as error:
            failures += 1
            damage = getattr(error, "pos", start + 1)
            position = end if (end := text.find("\n", damage)) >= 0 else len(text)
            yield Document(_salvage(text[start:damage]), line, start, position, whole=False)


def _salvage(beginning: str) -> dict[str, Any]:
    """A run that crashes never closes its JSON."""
    try:
        fields = from_json(beginning, allow_partial=True)
    except (ValueError, TypeError):
        return {}
    return fields if isinstance(fields, dict) else {}
