"""The lines that nccl-tests prints around its table, in every version. Repeats are bounded to keep scans linear."""

import re
from collections.abc import Iterator

from coursekit.readers.nccl_tests.rows import Columns

_COLUMN = r"(?:type|redop|op|root|(?:cpu)?time|algbw|busbw|#?wrong|error|res|i_\w{1,9}%?)\b%?"

# For each kind of line: words, one of which it must hold (a quick test), and its pattern. A space stands for any gap.
_LINES = {
    "version": ("-tests", r"nccl-tests version \S{1,40}(?: nccl-headers=\d{1,9} nccl-library=(?P<library>\d{1,9}))?"),
    "starting": ("starting", r"Collective test starting: (?:\S{0,200}/)?(?P<name>\w{1,60})"),
    "settings": ("nthread", r"nThreads?:? \d{1,9} nGpus:? \d{1,9}"),
    "sizes": ("maxbytes", r"maxBytes(?: to|:)? (?P<last>\d{1,19})(?: step: (?P<factor>\d{1,9})\(factor)?"),
    "label": ("backend machine", r"#\s?(?P<key>Backend|Machine): (?P<value>\S.{0,300})"),
    "library": ("version", r"rccl-tests: Version|[NR]CCL version(?: :)? (?P<version>\d{1,3}\.\d{1,3}\.\d{1,3})"),
    "device": (
        "device",
        r"Rank (?P<rank>\d{1,7})(?: Group (?P<group>-?\d{1,9}))?(?: Pid (?P<pid>\d{1,10}))? on (?P<host>\S{1,255})"
        r" device \d{1,3}\b(?: \[[^\]]{0,40}\](?P<name>(?:(?!\s\S{1,255}:\d{1,10}:\d)[^#\\]){0,80}))?",
    ),
    "placement": ("-place", r"(?P<out>out-of-place.{0,200}?(?:in-place|$))|in-place"),
    "header": ("busbw", rf"\b(?:size count|bytes N)(?: {_COLUMN}){{4,24}}"),
    "failure": (
        "failure timeout invalid",
        r"(?<!\S)(?:\S{1,255}: )?(?:Test (?:NCCL|CUDA|HIP|MPI) failure|Test timeout \(|Invalid number of GPUs:"
        r"|(?P<trace>Test failure \S{1,200}:\d)|(?:NCCL|Cuda) failure \S{1,200}\.cu:\d).{0,300}",
    ),
    "footer": (
        "bounds avg",
        r"(?:Out of bounds values\s*:\s*(?P<wrong>\d{1,20})"
        r"|Avg bus bandwidth\s*:\s*(?P<average>\d{1,20}(?:\.\d{1,20})?(?:e[+-]\d\d)?|-?nan|inf))(?P<verdict> FAILED)?",
    ),
    "concluded": ("concluded", r"Collective test concluded: (?:\S{0,200}/)?(?P<name>\w{1,60})"),
    "command": ("_perf", r"\b[a-z_]{1,30}_perf(?:_mpi)?\b"),
}
_PATTERNS = [
    (name, words.split(), re.compile(pattern.replace(" ", r"\s{1,200}"), re.ASCII | re.IGNORECASE))
    for name, (words, pattern) in _LINES.items()
]

CUES = (
    r"0 +(?=[nuibfhdc])(?:nccl)?(?:u?int|b?float|half|double|char|f0|fp0|bf0)",
    r"-(?:tests|place)",
    r"collective +test",
    r"nthread",
    r"maxbytes",
    r"# ?(?:backend|machine):",
    r"ccl +version",
    r"device +0+ *(?:\[|\n|$)",
    r"bus(?:bw| +bandwidth)",
    r"failure +[^ \n]{1,200}:0",
    r"test +(?:timeout|[a-z]{3,4} +failure)",
    r"number +of +gpus:",
    r"bounds +values",
    r"_perf",
)
FAMILIAR = "|".join([*CUES[:-1], r"test failure|0 +0+\.0+ +0+\.0+ |\(us\)|using devices"])
OPENING = (
    r"-tests version|Collective test starting|nThreads?:? +\d|# ?Backend:|Rank +0 .{0,300} device |busbw"
    r"|(?P<row>\d +\d{1,19} +(?:float|half|double|bfloat|u?int))"
)
_WORDS = [word for _, words, _ in _PATTERNS for word in words]
LIBRARY_MESSAGE = re.compile(r"NCCL (?:INFO|WARN|TRACE)|UCX +[A-Z]{4,5}\b")
_MEASUREMENT = re.compile(r"\d+[.,]\d+(?:e[+-]\d+)?|N/A")


def is_pasted_csv(line: str) -> bool:
    """A row of rccl-tests' CSV that a spreadsheet has parted with tabs. It would pass for a row of the table."""
    return "\t" in line and re.match(r"\d{1,9}\t[A-Za-z]{1,30}\t\d", line) is not None


def is_only_debug(line: str) -> bool:
    """A quick test, because debug lines are most of a large log. The table's own lines have wide gaps or a `#`."""
    return "NCCL INFO" in line and not (
        "  " in line or "#" in line or "\t" in line or "version" in line or "Test " in line
    )


def find(text: str) -> Iterator[tuple[str, re.Match[str]]]:
    """The markers in a line, from left to right. A paste can lose its line ends, so there may be several."""
    lower = text.lower()
    if not (present := set(filter(lower.__contains__, _WORDS))):
        return
    found = [
        (name, match)
        for name, words, pattern in _PATTERNS
        if not present.isdisjoint(words)
        for match in pattern.finditer(text)
    ]
    end = 0
    for name, match in sorted(found, key=lambda pair: pair[1].start()):
        if match.start() >= end:
            end = match.end()
            yield name, match


def columns_from(header: str, *, in_place_only: bool) -> Columns:
    names = header.lower().split()
    times = [index for index, name in enumerate(names) if name.endswith("time")]
    if not times:
        return Columns()
    # A header that a terminal has wrapped shows one half of two. Only these builds really print one.
    single = len(times) == 1 and (in_place_only or (names[0] == "bytes" and "op" not in names and "root" in names))
    return Columns(
        has_root="root" in names,
        has_op="redop" in names or "op" in names,
        half_width=max(times[1] - times[0], 3) if len(times) > 1 else None,
        halves=1 if single else 2,
        in_place_only=single and in_place_only,
        milliseconds=names[0] == "bytes",
        cpu_time="cputime" in names,
    )


def looks_like_data(line: str) -> bool:
    return sum(bool(_MEASUREMENT.fullmatch(word)) for word in line.split()[:60]) >= 3


def version_from_code(code: int) -> str:
    """22902 is 2.29.2. Before 2.9 the code had a digit fewer."""
    major, rest = divmod(code, 10000 if code >= 10000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"
