"""Lines of pasted terminal output, for every reader of text."""

import re
import string

from coursekit.errors import InputError
from coursekit.textfiles import printable

MAX_LINE_LENGTH = 1_000_000

# Colours and cursor moves, also as `cat -v` and syslog spell them; and window titles.
_TERMINAL_CODES = {
    "\x1b": re.compile(r"\x1b(?:\[[0-9;?]{0,40}[A-Za-z]|\][^\x07\x1b\n]{0,400}\x07|\(B)"),
    "^[[": re.compile(r"\^\[\[[0-9;?]{0,40}[A-Za-z]"),
    "#033[": re.compile(r"#033\[[0-9;?]{0,40}[A-Za-z]"),
}
# Web pages and word processors change spaces, minus signs and quotes.
_LOOKALIKES = {
    **dict.fromkeys("\xa0\u2002\u2003\u2007\u2008\u2009\u200a\u202f\u3000", " "),
    **dict.fromkeys("−–", "-"),
    **dict.fromkeys("‘’", "'"),
}
# Open MPI's `[1,0]<stdout>:` and MPICH's `[0]` tag each write, so they can land in the middle of a line.
_LAUNCHER_TAG = re.compile(r"\[\d{1,9}(?:,\d{1,9})?\](?:<std(?:out|err)>:?)?")

# pdsh's `node7: `, srun's `3: ` and the tags above, after any timestamp. A time's own colons have no space after them.
SPEAKER = re.compile(r"(?<![\w:.-])([\w.-]{1,64}): |\[\d{1,9},(\d{1,9})\]<std|^\[(\d{1,9})\] ")
# The same at the very start of a line, and the forms of kubectl, torchrun, Docker Compose and `grep -H`.
_LABEL = re.compile(
    r"[\s>]{0,40}(?:\[?(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d[\d.,:+Z-]{0,16}\]?\s{1,9})?"
    r"(?:(\d{1,9}):\s|([A-Za-z][\w./@-]{0,200}|[\d.]{7,15}):[\s#]|([A-Za-z][\w.-]{0,64}\d) {1,40}\| "
    r"|\[([\w.:-]{0,64}\d,\d{1,9}|\d{1,9}|[A-Za-z][\w./-]{0,200})\])"
)
_SKETCH = bytes.maketrans(
    f"{string.ascii_uppercase}{string.digits}\t|".encode(), f"{string.ascii_lowercase}{'0' * 10}  ".encode()
)


def cleaned(text: str, first_line: int = 1) -> str:
    """Whole lines without terminal codes, and with plain spaces and minus signs."""
    position = 0
    while len(text) - position > MAX_LINE_LENGTH:
        end = text.rfind("\n", position, position + MAX_LINE_LENGTH + 1)
        if end < 0:
            number = first_line + text.count("\n", 0, position)
            raise InputError(f"line {number}: longer than the limit of {MAX_LINE_LENGTH:,} characters.")
        position = end + 1
    for start, codes in _TERMINAL_CODES.items():
        text = codes.sub("", text) if start[0] in text and start in text else text
    if not text.isascii():
        for odd, plain in _LOOKALIKES.items():
            text = text.replace(odd, plain)
    return text


def sketch_of(text: str) -> bytes:
    """Its shape, for patterns to search: lower case, every digit a 0, and tabs and bars as spaces."""
    return text.encode("ascii", "replace").translate(_SKETCH)


def without_launcher_tags(line: str) -> str:
    return _LAUNCHER_TAG.sub(" ", line) if "[" in line else line


def quoted(text: str, *, limit: int = 200) -> str:
    """A piece of a log, short and safe enough to print."""
    text = printable(" ".join(text.split()))
    return text if len(text) <= limit else text[: limit - 3] + "..."


def speaker(prefix: str) -> str:
    """The host or rank that a launcher's prefix names, or "" if it names none."""
    found = SPEAKER.search(prefix[:200])
    return found[found.lastindex or 0] if found else label_of(prefix)


def label_of(line: str) -> str:
    """As `speaker`, for a whole line, whose own words may have colons after them."""
    found = _LABEL.match(line)
    return found[found.lastindex or 0] if found else ""


def words_of(line: str) -> list[str]:
    return without_launcher_tags(line).replace("|", " ").split()


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
