"""Runs of nccl-tests or `coursekit bench` that failed, hung, stopped early or tested the wrong thing."""

from collections import defaultdict
from collections.abc import Iterator

from coursekit.diagnosis.case import Case
from coursekit.diagnosis.findings import Finding, Severity, cite, finding
from coursekit.readers import NcclTestsRun
from coursekit.readers.nccl_debug.job import DebugLog
from coursekit.readers.nccl_tests.run import is_wrong_values
from coursekit.readers.saved_sweeps import SavedSweep
from coursekit.units import format_size


def check(case: Case) -> Iterator[Finding]:
    for saved in case.of(SavedSweep):
        evidence = cite(saved, (saved.line, " ".join(saved._describe())))
        if saved.sweep.wrong:
            yield finding("fault", "wrong-values", "A collective gave wrong values", evidence)
        if not (saved.sweep.complete and len(saved.sweep)):
            yield finding("fault", "incomplete-run", "The benchmark stopped before its last row", evidence)
    debug_logs = {log.source for log in case.of(DebugLog)}
    for run in case.of(NcclTestsRun):
        yield from _outcome(run, in_debug_log=run.source in debug_logs)
    yield from _copies(case.of(NcclTestsRun))


def _outcome(run: NcclTestsRun, *, in_debug_log: bool) -> Iterator[Finding]:
    verdicts = [error for error in run.errors if is_wrong_values(error.text)]
    too_slow = [error for error in run.errors if error.text.lower().startswith("avg bus")]
    errors = [error for error in run.errors if error not in verdicts + too_slow]
    hosts = set(run.ranks_on_hosts)
    where = f" on {host}" if (host := hosts.pop() if len(hosts) == 1 else run.host) else ""
    if run.wrong_rows or verdicts:
        rows = [(row.line, f"wrong elements at {format_size(row.size, binary=True)}") for row in run.wrong_rows]
        yield finding("fault", "wrong-values", f"A collective gave wrong values{where}", cite(run, *verdicts, *rows))
    if too_slow:
        rule = "slow-scale-up" if run.summary["hosts"] == 1 else "slow-network"
        yield finding("fault", rule, f"The run{where} missed its own NCCL_TESTS_MIN_BW", cite(run, *too_slow))
    severity: Severity = "fault" if run.stopped_early else "warning"
    # People paste the start of a debug log, to show how NCCL set itself up.
    is_excerpt = not run.has_header and (in_debug_log or not (run.devices or run.summary["program"]))
    if errors:
        yield finding("fault", "run-failed", f"nccl-tests failed{where}", cite(run, *errors))
    elif run.rows and not run.summary["finished"]:
        last = f"the last row is for {format_size(run.rows[-1].size, binary=True)}, and no footer follows"
        title = f"The run{where} {'stopped before its last row' if run.stopped_early else 'is not shown to have ended'}"
        yield finding(severity, "incomplete-run", title, cite(run, (run.rows[-1].line, last)))
    elif not run.rows and run.stopped_early and not (is_excerpt and run.summary["ranks"] in (1, None)):
        start = cite(run, (run.line, "the run starts here"))
        yield finding("warning" if is_excerpt else "fault", "no-rows", f"The run{where} printed no rows", start)
    elif not run.sweeps and not run.failures:
        yield finding(
            "note", "not-judged", "A run gives no timings to judge", cite(run, (run.line, run._why_no_sweep()))
        )


def _copies(runs: list[NcclTestsRun]) -> Iterator[Finding]:
    """pdsh is meant to start a copy on each host. A launcher that numbers its ranks is meant to start one job."""
    together: defaultdict[tuple[str, int], list[NcclTestsRun]] = defaultdict(list)
    for run in runs:
        if run.host.rpartition(",")[2].isdigit() or run.copies > 1:
            together[run.source, 0 if run.host else run.line].append(run)
    for group in together.values():
        if (copies := max(len({run.host for run in group}), *(run.copies for run in group))) > 1:
            leaders = [(run.line, f"rank 0 on {each.host}") for run in group for each in run.devices if each.rank == 0]
            severity: Severity = "fault" if all(run.summary["ranks"] == 1 for run in group) else "warning"
            title = f"{copies} separate copies of the test ran, in place of one job"
            yield finding(severity, "separate-copies", title, cite(group[0], *leaders or [(group[0].line, "a run")]))
