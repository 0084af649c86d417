"""Lines that no reader understood, any of which may be the one that tells of the fault."""

from collections.abc import Iterator

from coursekit.diagnosis.case import Case
from coursekit.diagnosis.findings import Finding, cite, finding
from coursekit.readers.lines import plural
from coursekit.readers.nccl_debug.job import DebugLog
from coursekit.readers.strays import MOST_COUNTED


def check(case: Case) -> Iterator[Finding]:
    for record in case.records:
        count, first, alarming = record.strays
        if alarming:
            title = "Some lines report errors that no rule knows"
            yield finding("warning", "unread-lines", title, cite(record, *alarming))
        if record.unread:
            title, evidence = "Some lines looked like data and could not be read", cite(record, *record.unread)
            if isinstance(record, DebugLog):  # the ranks of a healthy job write over each other's lines
                yield finding("note", "not-judged", title, evidence)
            else:
                yield finding("warning", "unread-lines", title, evidence)
        if count > len(alarming):
            title = f"{'At least ' * (count == MOST_COUNTED)}{plural(count, 'line')} went unread"
            evidence = cite(record, *[line for line in first if line not in alarming][:3])
            yield finding("note", "not-judged", f"{title}: no reader knows the format", evidence)
