"""Grading a class: from what was handed in to the gradebook, the tables and the pages."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from coursekit.classroom import exports, pages
from coursekit.classroom.assignment import load
from coursekit.classroom.folder import ClassFolder, opened
from coursekit.classroom.gradebook import gradebook_for
from coursekit.classroom.intake import Intake, Version
from coursekit.classroom.marking import Mark, Marker
from coursekit.classroom.remembering import remembering
from coursekit.classroom.results import ClassResults, Result, figure
from coursekit.classroom.roster import Student
from coursekit.classroom.sandbox import sandbox_command
from coursekit.classroom.supervisor import Limits, Supervisor
from coursekit.errors import InputError
from coursekit.runtime.hardware import available_memory, usable_cores


class _Marked(NamedTuple):
    version: Version
    marks: dict[str, Mark]

    @property
    def points(self) -> float:
        return sum(mark.points for mark in self.marks.values())


def grade(
    lab: int,
    source: Path | None,
    class_folder: Path,
    *,
    limits: Limits,
    jobs: int | None = None,
    sandboxed: bool = True,
    afresh: bool = False,
    on_progress: Callable[[int, int, Result], None] = lambda *_: None,
    tell: Callable[[str], None] = lambda _: None,
) -> tuple[ClassResults, Path]:
    """Take in `source`, grade everything received so far, and return the results and the folder of reports."""
    with opened(class_folder) as folder:
        assignment = load(folder, lab)
        sandbox = sandbox_command([folder.path, *filter(None, [source])]) if sandboxed else None
        intake = Intake(folder, lab)
        if source:
            intake.take_in(folder, assignment, source)
        if intake.is_empty:
            raise InputError(f"nothing has been handed in for lab {lab}. Name a folder or a zip of submissions.")
        for outcomes in folder.of_lab("outcomes", lab).glob("*.json") if afresh else ():
            outcomes.unlink()
        students, marker, stop = folder.students(lab), Marker(assignment, may_replay=sandboxed), threading.Event()
        supervisors = [Supervisor(lab, limits, sandbox=sandbox, stop=stop) for _ in range(jobs or _room_for(limits))]

        def mark(student: Student) -> tuple[list[_Marked], list[str]]:
            seeds, supervisor = (folder.seed(student, lab), folder.seed(student, lab, "grading")), supervisors.pop()
            try:
                run = remembering(folder.of_lab("outcomes", lab) / f"{student.key}.json", supervisor.run, limits)
                versions, notes = intake.received(student)
                return [_Marked(each, marker.mark(each.submission.cells, run, seeds=seeds)) for each in versions], notes
            finally:
                supervisor.end_student()
                supervisors.append(supervisor)

        results: dict[Student, Result] = {}
        with gradebook_for(folder, assignment) as gradebook, ThreadPoolExecutor(len(supervisors)) as pool:
            try:
                under_way = {pool.submit(mark, student): student for student in students}
                for future in as_completed(under_way):
                    student, (marked, notes) = under_way[future], future.result()
                    versions = [each.version for each in marked]
                    result = gradebook.record(student, versions, _best(marked)) if marked else Result(student)
                    result.notes[:0] = [*notes, *_notes(result, marked)]
                    results[student] = result
                    on_progress(len(results), len(students), result)
            finally:
                stop.set()
                pool.shutdown(cancel_futures=True)
                for supervisor in supervisors:
                    supervisor.close()
        everyone = ClassResults(assignment, [results[student] for student in students], intake.strays)
        return everyone, _write_reports(folder, everyone, tell)


def _room_for(limits: Limits) -> int:
    return max(1, min(usable_cores(), available_memory() // limits.memory))


def _best(marked: list[_Marked]) -> dict[str, Mark]:
    """Each exercise's best mark. Of equal ones, that of the newest notebook that has an answer."""
    return {
        name: max((each.marks[name] for each in reversed(marked)), key=lambda mark: (mark.points, bool(mark.code)))
        for name in marked[0].marks
    }


def _notes(result: Result, marked: list[_Marked]) -> list[str]:
    notes = []
    if len(marked) > 1:
        files = sorted(f"{each.version.file} ({figure(each.points)}, kept as {each.version.kept})" for each in marked)
        notes.append(f"Duplicate: {len(marked)} different notebooks: {', '.join(files)}. Each exercise's best counts.")
    notes += [
        f"Exercise {line.question.id} {line.mark.disagreement}."
        for line in result.lines
        if line.mark and line.mark.disagreement
    ]
    if result.lines and not any(line.answer for line in result.lines):
        notes.append("The notebook has no answers in it. Was it saved before it was handed in?")
    return notes


def _write_reports(folder: ClassFolder, everyone: ClassResults, tell: Callable[[str], None]) -> Path:
    files = {"marks.csv": exports.marks_table(everyone), **exports.imports(everyone, tell)}
    files["summary.html"] = pages.summary_page(everyone)
    files |= {f"feedback/{each.student.key}.html": pages.feedback_page(everyone, each) for each in everyone.results}
    return folder.renew("results", everyone.assignment.lab, files, tell)
