"""From a MyST source to blocks that remember their lines.

jupytext reads a cell's options as YAML, which makes exercise 1.10 into 1.1 and trips on a caption's colons. It also
sees no colon fences. So the fences are read here.
"""

import re
from dataclasses import dataclass, field
from typing import TypeAlias

import webencodings

from coursekit.errors import unknown_name
from coursekit.publishing.layout import SourceError

BOX_KINDS = ("note", "rule", "mistake", "answer", "hint", "written")
_CELL_OPTIONS = ("tags", "caption", "alt", "exercise", "check", "points")
_MOST_NESTING = 8
_MOST_BYTES = 2_000_000

_CODE_FENCE = re.compile(r"(\s*)(`{3,}(?=[^`]*$)|~{3,})\s*(.*)")
_COLON_FENCE = re.compile(r"(\s*)(:{3,})\s*(.*)")
_DIRECTIVE = re.compile(r"\{([\w-]+)\}\s*(.*)")
_OPTION = re.compile(r":([\w-]+):(.*)")
_HEADING = re.compile(r"#{1,6} ")


@dataclass(frozen=True)
class Text:
    """Markdown that starts on `line`. It is `literal` when it is a fenced listing, which is passed on untouched."""

    line: int
    text: str
    literal: bool = False
    starts_cell: bool = False


@dataclass(frozen=True)
class Code:
    line: int  # of the opening fence
    first_line: int  # of the code
    code: str
    options: dict[str, Text]


@dataclass(frozen=True)
class Box:
    line: int
    kind: str
    title: Text
    options: dict[str, Text]
    body: list["Block"] = field(default_factory=list)


Block: TypeAlias = Text | Code | Box


def parse(content: bytes) -> list[Block]:
    if len(content) > _MOST_BYTES:
        raise SourceError(1, f"a source may hold {_MOST_BYTES:,} bytes, not {len(content):,}.")
    try:
        text, _ = webencodings.decode(content, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        raise SourceError(
            error.object.count(b"\n", 0, error.start) + 1, "this is not UTF-8; save it as UTF-8."
        ) from None
    return _Reader([line.rstrip() for line in re.split(r"\r\n|\r|\n", text)]).read()


class _Reader:
    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        self.taken = 0  # so also the number of the line last taken

    def read(self) -> list[Block]:
        while self.taken < len(self.lines) and not self.lines[self.taken]:
            self.taken += 1
        if self.lines[self.taken : self.taken + 1] == ["---"]:
            if "---" not in self.lines[self.taken + 1 :]:
                raise SourceError(self.taken + 1, "the front matter has no closing ---.")
            self.taken = self.lines.index("---", self.taken + 1) + 1
        return self._blocks(None, 0, 0)

    def _take(self) -> str:
        self.taken += 1
        return self.lines[self.taken - 1]

    def _blocks(self, inside: Box | None, colons: int, depth: int) -> list[Block]:
        blocks: list[Block] = []
        while self.taken < len(self.lines):
            line = self._take()
            if fence := _CODE_FENCE.fullmatch(line):
                blocks.append(self._fenced(fence, inside))
            elif fence := _COLON_FENCE.fullmatch(line):
                if not fence[3] and len(fence[2]) == colons:
                    return blocks
                blocks.append(self._box(fence, inside, colons, depth))
            elif inside is None and line.startswith("+++"):
                blocks.append(Text(self.taken, "", starts_cell=True))
            else:
                blocks.append(self._prose(line))
        if inside is not None:
            raise SourceError(inside.line, f"this {{{inside.kind}}} has no closing {':' * colons}.")
        return blocks

    def _prose(self, first: str) -> Text:
        start, lines = self.taken, [first]
        while self.taken < len(self.lines):
            ahead = self.lines[self.taken]
            if ahead.startswith("+++") or any(kind.match(ahead) for kind in (_CODE_FENCE, _COLON_FENCE, _HEADING)):
                break
            lines.append(self._take())
        return Text(start, "\n".join(lines), starts_cell=bool(_HEADING.match(first)))

    def _fenced(self, fence: re.Match[str], inside: Box | None) -> Text | Code:
        start = self.taken
        closing = re.compile(rf"\s{{0,{len(fence[1]) + 3}}}{fence[2]}{fence[2][0]}*")
        end = next((at for at in range(start, len(self.lines)) if closing.fullmatch(self.lines[at])), None)
        if end is None:
            raise SourceError(start, f"this fence has no closing {fence[2]}.")
        directive = _DIRECTIVE.match(fence[3])
        if directive is None:
            self.taken = end + 1
            return Text(start, "\n".join(self.lines[start - 1 : end + 1]), literal=True)
        if directive[1] != "code-cell":
            raise SourceError(
                start, f"{{{directive[1]}}} would show as raw markup. Use {{code-cell}} or a colon fence."
            )
        if inside is not None or fence[1]:
            raise SourceError(start, "a code cell cannot be indented or stand inside a colon fence.")
        options = self._options(_CELL_OPTIONS)
        while self.taken < end and not self.lines[self.taken]:
            self.taken += 1
        first, self.taken = self.taken, end + 1
        return Code(start, first + 1, "\n".join(self.lines[first:end]).rstrip(), options)

    def _box(self, fence: re.Match[str], inside: Box | None, colons: int, depth: int) -> Box:
        start, directive = self.taken, _DIRECTIVE.match(fence[3])
        if directive is None:
            raise SourceError(start, f"{fence[0].strip()} neither opens a box, as :::{{note}} does, nor closes one.")
        if directive[1] not in BOX_KINDS:
            raise SourceError(start, str(unknown_name("box", directive[1], BOX_KINDS)))
        if fence[1]:
            raise SourceError(start, "a colon fence cannot be indented.")
        if inside is not None and len(fence[2]) == colons:
            cause = f"the {{{inside.kind}}} on line {inside.line} is still open. Close it, or give it more colons."
            raise SourceError(start, cause)
        if inside is not None and directive[1] == "written":
            raise SourceError(start, "a written answer cannot stand inside another box.")
        if depth >= _MOST_NESTING:
            raise SourceError(start, f"boxes may nest {_MOST_NESTING} deep.")
        options = self._options(("points",) if directive[1] == "written" else ())
        box = Box(start, directive[1], Text(start, directive[2]), options)
        box.body.extend(self._blocks(box, len(fence[2]), depth + 1))
        return box

    def _options(self, allowed: tuple[str, ...]) -> dict[str, Text]:
        options: dict[str, Text] = {}
        while self.taken < len(self.lines) and (option := _OPTION.match(self.lines[self.taken])):
            self._take()
            name = option[1]
            if not allowed:
                raise SourceError(self.taken, f"this box takes no options, so not :{name}:.")
            if name not in allowed:
                raise SourceError(self.taken, str(unknown_name("option", name, allowed)))
            if name in options or not option[2].strip():
                raise SourceError(self.taken, f":{name}: needs one value, given once.")
            options[name] = Text(self.taken, option[2].strip())
        return options
