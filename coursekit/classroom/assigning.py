"""Each student's copy of a lab."""

import copy
import re
from collections.abc import Callable
from pathlib import Path

from coursekit.classroom import assignment
from coursekit.classroom.assignment import Cell, Notebook, counted_ids, exercise_id, role
from coursekit.classroom.editions import next_edition, stamped
from coursekit.classroom.enrolment import merged
from coursekit.classroom.folder import FORMAT_VERSION, opened
from coursekit.classroom.marking import Marker
from coursekit.classroom.own_exercises import with_own_exercises, without_hidden_tests
from coursekit.classroom.roster import Student, read_roster
from coursekit.classroom.supervisor import Limits, Supervisor
from coursekit.errors import InputError
from coursekit.publishing.learner_notebook import as_file
from coursekit.publishing.replacing import set_aside
from coursekit.textfiles import display_name, printable

_SEED_LINE = re.compile(r"^lab = exercises\.lab\((\d+), seed=0\).*", re.MULTILINE)


def assign(
    lab: int,
    roster: str,
    class_folder: Path,
    own_exercises: str | None = None,
    tell: Callable[[str], None] = lambda _: None,
) -> list[Path]:
    """Write a copy for everyone who has been on this lab's roster, with the course's latest corrections."""
    listed, stock, notices = read_roster(roster), stamped(assignment.stock_master(lab)), list[str]()
    master = stock
    if own_exercises is not None:
        master, solved = with_own_exercises(stock, own_exercises)
        _try_out(lab, master, solved, display_name(own_exercises))
    with opened(class_folder, create=True) as folder:
        everyone, listed = merged(folder.students(), listed, notices.append)
        if (path := assignment.master_path(folder, lab)).exists():
            assignment.load(folder, lab)  # which refuses a damaged one
            before = assignment.read_notebook(path)
            master = next_edition(before, stock, master if own_exercises else None, notices.append)
            if counted_ids(master) != counted_ids(before):
                if folder.of_lab("received", lab).exists():
                    cause = "its tests can be mended but its exercises cannot change"
                    raise InputError(f"lab {lab} has been graded, so {cause}.")
                notices.append("Your own exercises are not those of the earlier copies. Hand out every copy again.")
            if master["cells"] != before["cells"]:
                kept = set_aside(path, folder.of_lab("replaced/source", lab))
                notices.append(f"The lab as it was set before is now {display_name(kept)}.")
        assignment.save(folder, lab, master)
        as_set = assignment.load(folder, lab)
        folder.enrol(everyone, lab, listed)
        copies = {
            f"{as_set.stem}-{student.key}.ipynb": as_file(copy_for(as_set.master, student, folder.seed(student, lab)))
            for student in folder.students(lab)
        }
        place = folder.renew("handouts", lab, copies, notices.append)
    for notice in notices:
        tell(notice)
    return [place / name for name in copies]


def copy_for(master: Notebook, student: Student, seed: str) -> Notebook:
    notebook = copy.deepcopy(master)
    lab = notebook["metadata"]["coursekit"]["lab"]
    notebook["metadata"]["coursekit"] = {"version": FORMAT_VERSION, "lab": lab, "student": student.key, "seed": seed}
    for cell in notebook["cells"]:
        if role(cell) == "check":
            cell["source"] = without_hidden_tests(cell["source"])
        elif cell["cell_type"] == "code":
            cell["source"] = _SEED_LINE.sub(
                rf'lab = exercises.lab(\1, seed="{seed}")  # yours: keep it', cell["source"]
            )
    worth = [cell for cell in notebook["cells"] if role(cell) in ("check", "written")]
    points = ", ".join(f"{exercise_id(cell)}: {cell['metadata']['nbgrader']['points']:g}" for cell in worth)
    notice = (
        f"> **This copy belongs to `{student.key}`**, and has numbers of its own. Hand in this file. Your functions "
        "will be graded by the checks below, on other inputs, so keep their names. A written answer goes in the cell "
        f"that asks for it. Points: {points}."
    )
    notebook["cells"].insert(1, {"cell_type": "markdown", "id": "owner", "metadata": {}, "source": notice})
    return notebook


def _try_out(lab: int, master: Notebook, solved: list[Cell], file: str) -> None:
    """Find out now, and not after the deadline, that a solution fails its own tests or that a test cannot fail."""
    own = {cell["id"]: cell for cell in solved}
    marker = Marker(assignment.assignment_of(lab, master, {}))
    stock = assignment.stock_solutions(lab)
    cells = [own.get(cell["id"]) or stock.get(cell["id"]) or cell for cell in master["cells"]]
    idle = [cell | {"source": cell["source"].replace("raise NotImplementedError", "pass")} for cell in master["cells"]]
    questions = [each for each in marker.questions if each.cell["id"] in own]
    if unused := [each.id for each in questions if not marker.asks_for(each)]:
        raise InputError(f"{file}: the check of exercise {unused[0]} uses none of the functions that students write.")
    with Supervisor(lab, Limits(), sandbox=None) as supervisor:
        marks, for_nothing = (
            marker.mark(each, supervisor.run, seeds=("trial", "hidden"), only=questions) for each in (cells, idle)
        )
    for question in questions:
        if (mark := marks[question.id]).points < question.points:
            cause = printable(" ".join(mark.outcome.feedback.split()))
            raise InputError(f"{file}: your solution to exercise {question.id} does not earn its points. {cause}")
        if 0 < question.points == for_nothing[question.id].points:
            raise InputError(f"{file}: a function that does nothing passes exercise {question.id}. Add an assert.")
