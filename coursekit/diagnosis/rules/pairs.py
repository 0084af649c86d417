"""A slow node, found by running the same test on many pairs of nodes, or on each node alone (chapter 13)."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from coursekit.diagnosis.case import Case
from coursekit.diagnosis.comparison import LARGE
from coursekit.diagnosis.findings import Evidence, Finding, Severity, cite, finding, listed
from coursekit.diagnosis.hardware import ON_GPUS
from coursekit.readers import NcclTestsRun
from coursekit.units import format_rate

SLOW, VERY_SLOW = 0.8, 0.5  # of a typical run's bandwidth
MOST_OF_ITS_RUNS = 0.75


class _Result(NamedTuple):
    hosts: frozenset[str]
    busbw: float  # 0 for a run that failed
    evidence: Evidence
    is_copy: bool = False  # it ran beside others, on hosts not known, and the model cannot judge it


def check(case: Case) -> Iterator[Finding]:
    blamed: dict[str, Finding] = {}
    for name, results in _like_runs(case):
        if len({result.hosts for result in results}) < 2 and not any(result.is_copy for result in results):
            continue
        # One bad node of three spoils two pairs of three, so the typical run is sought among the faster half.
        rates = sorted(result.busbw for result in results)
        typical = median(rates[len(rates) * 2 // 3 :] if len(rates) < 6 else rates[len(rates) // 2 :])
        usual = Evidence("the other runs", None, f"{name} typically reaches {format_rate(typical)}")
        slow = [result for result in results if result.busbw < SLOW * typical]
        while suspect := _suspect(results, slow):
            own = [result for result in slow if suspect in result.hosts]
            count = sum(suspect in result.hosts for result in results)
            where = f"in {len(own)} of its {count} runs" if count > 1 else "beside its peers"
            title = f"Node {suspect} {'is slow' if any(result.busbw for result in own) else 'fails'} {where}"
            is_sure = len(own) == count and (count > 1 or own[0].busbw < VERY_SLOW * typical)
            evidence = [usual, *(result.evidence for result in own)]
            if suspect not in blamed or (is_sure and blamed[suspect].severity != "fault"):
                blamed[suspect] = finding("fault" if is_sure else "warning", "slow-node", title, evidence, host=suspect)
            results, slow = ([each for each in group if suspect not in each.hosts] for group in (results, slow))
        if slow := [result for result in slow if result.busbw]:
            names = listed("+".join(sorted(result.hosts)) or "one of the hosts" for result in slow)
            is_sure = any(result.is_copy and result.busbw < VERY_SLOW * typical for result in slow)
            severity: Severity = "fault" if is_sure else "warning"
            yield finding(
                severity, "slow-pair", f"{name} is slow on {names}", [usual, *(each.evidence for each in slow)]
            )
    yield from blamed.values()


def _suspect(results: list[_Result], slow: list[_Result]) -> str | None:
    """The node with the most slow runs, if most of its runs are slow. One pair cannot tell its two nodes apart."""
    runs: defaultdict[str, int] = defaultdict(int)
    slow_runs: defaultdict[str, list[frozenset[str]]] = defaultdict(list)
    for result in results:
        for host in result.hosts:
            runs[host] += 1
    for result in slow:
        for host in sorted(result.hosts):
            slow_runs[host].append(result.hosts)
    suspects = [
        host
        for host, groups in slow_runs.items()
        if len(groups) >= MOST_OF_ITS_RUNS * runs[host] and len(set(groups)) >= len(groups[0])
    ]
    return max(suspects, key=lambda host: len(slow_runs[host]), default=None)


def _like_runs(case: Case) -> Iterator[tuple[str, list[_Result]]]:
    """Runs of one collective, on as many ranks and nodes of one GPU, up to one size."""
    groups: defaultdict[tuple[object, ...], list[_Result]] = defaultdict(list)
    names: dict[tuple[object, ...], str] = {}
    key: tuple[object, ...]
    for run in case.comparisons:
        largest = run.sweep.sizes.max()
        is_copy = isinstance(run.record, NcclTestsRun) and run.record.copies > 1 and run.prediction is None
        hosts = frozenset(run.hosts or filter(None, [run.record.host]))
        is_timed = largest >= LARGE and run.sweep.origin in ON_GPUS and run.sweep.ranks != 1
        if is_timed and (is_copy or 1 <= len(hosts) <= 2):
            summary = run.record.summary
            key = (summary["collective"], run.sweep.ranks, len(hosts), tuple(summary.get("devices", ())), largest)
            groups[key].append(_Result(hosts, float(run.busbw[run.best]), run.row(run.best), is_copy))
            names[key] = run.name
    for failed in case.of(NcclTestsRun):
        if failed.errors and not failed.rows:
            hosts, summary = frozenset(device.host for device in failed.devices), failed.summary
            for key, results in groups.items():
                if key[:3] == (summary["collective"], summary["ranks"], len(hosts)):
                    results.append(_Result(hosts, 0.0, cite(failed, failed.errors[0])[0]))
    return ((names[key], results) for key, results in groups.items())
