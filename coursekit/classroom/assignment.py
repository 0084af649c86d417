"""A lab as it was set for a class: the master notebook, which has stubs and every test, and how to mark it."""

import copy
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import tomlkit

from coursekit.classroom.folder import FORMAT_VERSION, ClassFolder, lab_name, refuse_newer
from coursekit.errors import InputError
from coursekit.materials import course_folder
from coursekit.publishing.learner_notebook import learner_notebook
from coursekit.saving import write_whole
from coursekit.textfiles import display_name, printable, read_text

# As JSON has them, but with each cell's source as one string.
Notebook: TypeAlias = dict[str, Any]
Cell: TypeAlias = dict[str, Any]

_MARKING_HEADER = """\
# How this lab is marked. Edit it, and run `coursekit grade` again: no submission has to be rerun.
# [points] is what each exercise is worth, [credit] the share of that for a named near miss,
# and [rubric] what a marker is shown beside each written answer.
"""


@dataclass(frozen=True, kw_only=True)
class Question:
    """One thing that earns points. `cell` is its check, or the place for its written answer."""

    id: str
    title: str
    points: float
    cell: Cell
    credit: dict[str, float]
    rubric: list[tuple[float, str]]
    model_answer: str

    @property
    def is_written(self) -> bool:
        return bool(self.cell["cell_type"] == "markdown")


@dataclass(frozen=True)
class Assignment:
    lab: int
    master: Notebook
    questions: list[Question]

    @property
    def name(self) -> str:
        return lab_name(self.lab)

    @property
    def stem(self) -> str:
        """Such as 03-build-the-ring."""
        return str(self.master["metadata"]["coursekit"]["stem"])

    @property
    def title(self) -> str:
        return str(self.master["cells"][0]["source"].partition("\n")[0].removeprefix("# "))


def role(cell: Cell) -> str:
    """exercise, check or written, or nothing for a cell that the course provides."""
    return str(cell["metadata"].get("nbgrader", {}).get("grade_id", "").partition("-")[0])


def exercise_id(cell: Cell) -> str:
    return str(cell["metadata"]["coursekit"]["exercise"])


def counted_ids(master: Notebook) -> set[str]:
    """Those of the cells that hold an exercise, a check or a written answer."""
    return {cell["id"] for cell in master["cells"] if role(cell)}


def summary_place(cells: list[Cell]) -> int:
    """A lab's last cell of code is its summary. An instructor's own exercises stand just before it."""
    return max(index for index, cell in enumerate(cells) if cell["cell_type"] == "code")


def lab_number(text: str) -> int:
    """The lab that `3`, `lab03` or `labs/03-build-the-ring.ipynb` means."""
    if not (found := re.fullmatch(r"(?:lab[ _-]?)?(\d{1,3})(?:-.*)?", Path(text).name, re.IGNORECASE)):
        raise InputError(f"{printable(text)!r} is not a lab. Give its number, as in 3.")
    return int(found[1])


def stock_master(lab: int) -> Notebook:
    path = _stock_path(lab)
    master, solved = learner_notebook(path), stock_solutions(lab).values()
    answers = {exercise_id(cell): cell["source"] for cell in solved if role(cell) == "written"}
    master["metadata"]["coursekit"] = {"version": FORMAT_VERSION, "lab": lab, "stem": path.stem, "answers": answers}
    return master


def stock_solutions(lab: int) -> dict[str, Cell]:
    """The course's own answers, by their cells' ids."""
    path = _stock_path(lab)
    cells = read_notebook(path.parent / "solutions" / path.name)["cells"]
    return {cell["id"]: cell for cell in cells if role(cell) in ("exercise", "written")}


def master_path(folder: ClassFolder, lab: int) -> Path:
    return folder.of_lab("source", lab) / f"{lab_name(lab)}.ipynb"


def save(folder: ClassFolder, lab: int, master: Notebook) -> None:
    """Keep the master, and add to the marking scheme whatever it lacks. The instructor's edits stay."""
    path = master_path(folder, lab)
    if (scheme_path := path.with_name("marking.toml")).exists():
        scheme = _read_scheme(scheme_path)
    else:
        notes = tomlkit.parse((Path(__file__).with_name("notes") / f"{lab_name(lab)}.toml").read_text("utf-8")).unwrap()
        kept = {"version": FORMAT_VERSION, "points": {}} | {key: notes.get(key, {}) for key in ("credit", "rubric")}
        scheme = tomlkit.parse(_MARKING_HEADER + tomlkit.dumps(kept))
    worth = _worth(master)
    before = _worth(read_notebook(path)) if path.exists() else {}
    points = scheme.setdefault("points", {})
    points.update({name: value for name, value in worth.items() if before.get(name) != value})
    for table in ("points", "credit", "rubric"):
        for name in before.keys() - worth.keys():
            scheme.get(table, {}).pop(name, None)
    if before != worth or not scheme_path.exists():
        write_whole(scheme_path, tomlkit.dumps(scheme))
    write_whole(path, json.dumps(master, indent=1, ensure_ascii=False))


def load(folder: ClassFolder, lab: int) -> Assignment:
    if not (path := master_path(folder, lab)).exists():
        raise InputError(f"lab {lab} has not been assigned in {display_name(folder.path)}. Run `coursekit assign`.")
    master, scheme_path = read_notebook(path), path.with_name("marking.toml")
    refuse_newer(path, master["metadata"]["coursekit"]["version"])
    try:
        return assignment_of(lab, master, _read_scheme(scheme_path).unwrap())
    except (AttributeError, KeyError, TypeError):
        cause = "[points] and [credit] hold numbers, and each [[rubric]] has `points` and `for`"
        raise InputError(f"{display_name(scheme_path)}: {cause}.") from None
    except _BadScheme as error:
        raise InputError(f"{display_name(scheme_path)}: {printable(str(error))}") from None


def assignment_of(lab: int, master: Notebook, scheme: dict[str, Any]) -> Assignment:
    master, worth = copy.deepcopy(master), _worth(master)
    points, credit, rubric = (scheme.get(table, {}) for table in ("points", "credit", "rubric"))
    if unknown := {*points, *credit, *rubric} - worth.keys():
        raise _BadScheme(f'this lab has no exercise {min(unknown)}. An id goes in quotes, as in "{min(worth)}".')
    prose = "\n".join(cell["source"] for cell in master["cells"] if cell["cell_type"] == "markdown")
    titles = dict(re.findall(r"^#+ Exercise ([\w.]+)[:.] +(.+)", prose, re.MULTILINE))
    questions = []
    for cell in master["cells"]:
        if role(cell) in ("check", "written"):
            name = exercise_id(cell)
            cell["metadata"]["nbgrader"]["points"] = _amount(points.get(name, worth[name]), f"points for {name}", 1e4)
            questions.append(
                Question(
                    id=name,
                    title=titles.get(name, ""),
                    points=cell["metadata"]["nbgrader"]["points"],
                    cell=cell,
                    credit={key: _amount(share, f"credit for {key}", 1) for key, share in credit.get(name, {}).items()},
                    rubric=[(_amount(row["points"], "a rubric", 1e4), row["for"]) for row in rubric.get(name, [])],
                    model_answer=master["metadata"]["coursekit"]["answers"].get(name, ""),
                )
            )
    return Assignment(lab, master, questions)


class _BadScheme(Exception):
    pass


def _stock_path(lab: int) -> Path:
    paths = {lab_number(path.name): path for path in (course_folder() / "labs").glob("[0-9]*.ipynb")}
    if lab not in paths:
        raise InputError(f"there is no lab {lab}. The labs are 1 to {len(paths)}.")
    return paths[lab]


def _amount(value: object, what: str, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or math.isnan(value) or not 0 <= value <= most:
        raise _BadScheme(f"{what} must be a number from 0 to {most:g}, not {value!r}.")
    return value


def _worth(master: Notebook) -> dict[str, float]:
    graded = (cell for cell in master["cells"] if role(cell) in ("check", "written"))
    return {exercise_id(cell): cell["metadata"]["nbgrader"]["points"] for cell in graded}


def _read_scheme(path: Path) -> Any:
    try:
        scheme = tomlkit.parse(read_text(path, limit=1_000_000))
    except (tomlkit.exceptions.TOMLKitError, RecursionError) as error:
        raise InputError(f"{display_name(path)}: {printable(str(error))}") from None
    if isinstance(version := scheme.get("version"), int):
        refuse_newer(path, version)
    return scheme


def read_notebook(path: Path) -> Notebook:
    try:
        notebook = json.loads(path.read_bytes())
        for cell in notebook["cells"]:
            cell["source"] = "".join(cell["source"])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{display_name(path)} is damaged. Restore it from a backup.") from None
    return dict(notebook)
