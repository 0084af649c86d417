"""Taking submissions into the class folder, with a record of what became of every file."""

import hashlib
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from coursekit.classroom.assignment import Assignment
from coursekit.classroom.files import File, files_in
from coursekit.classroom.folder import ClassFolder, read_record, write_record
from coursekit.classroom.marking import Marker
from coursekit.classroom.owners import Owners
from coursekit.classroom.roster import Student
from coursekit.classroom.submission import Submission, parse_submission
from coursekit.errors import InputError
from coursekit.saving import write_whole
from coursekit.textfiles import display_name

MOST_NOTEBOOKS = 10  # from one student in one folder or zip
_OWN_FOLDERS = ("source", "received", "autograded", "results")


class Version(NamedTuple):
    """One of a student's notebooks: its name as it came, its date, and the name of the copy that is kept."""

    file: str
    date: str
    kept: str
    submission: Submission


class Intake:
    """Every notebook ever received is kept and counts, so the order in which they came makes no difference."""

    def __init__(self, folder: ClassFolder, lab: int) -> None:
        self._home = folder.of_lab("received", lab)
        self._by_seed = {folder.seed(student, lab): student for student in folder.students(lab)}
        record = read_record(path) if (path := self._home / "intake.json").exists() else {}
        self._students: dict[str, dict[str, list[Any]]] = record.get("students", {})
        self._dates: dict[str, str] = record.get("dates", {})
        # These two are by source, so that what was said of a folder goes once it is mended and graded again.
        self._notes: dict[str, dict[str, list[str]]] = record.get("notes", {})
        self._strays: dict[str, list[str]] = record.get("strays", {})

    @property
    def is_empty(self) -> bool:
        return not (self._students or self._strays)

    @property
    def strays(self) -> list[str]:
        """The files that are nobody's, with the cause."""
        return sorted({stray for of_source in self._strays.values() for stray in of_source})

    def received(self, student: Student) -> tuple[list[Version], list[str]]:
        """A student's different notebooks, the oldest first, and what there is to say of their files."""
        entry = self._students.get(student.key, {"notebooks": [], "notes": []})
        notes = {*entry["notes"], *(note for each in self._notes.values() for note in each.get(student.key, ()))}
        versions: dict[str, Version] = {}
        for date, name, kept in sorted((self._dates.get(kept, ""), name, kept) for name, kept in entry["notebooks"]):
            try:
                submission = parse_submission((self._home / kept).read_bytes())
            except FileNotFoundError:
                notes.add(f"{name} no longer counts, since {kept} has been deleted from received/.")
                continue
            except InputError as error:
                raise InputError(f"{display_name(self._home / kept)}: {error} Grade the original again.") from None
            versions.setdefault(submission.digest, Version(name, date, kept, submission))
            if (given_to := self._given_to(submission)) != student:
                whose = f"the copy given to {given_to.key}" if given_to else "not a copy that was handed out"
                notes.add(f"{name} is {whose}. It was graded as {student.key}'s.")
        return list(versions.values()), sorted(notes) or ["Missing: nothing was handed in."] * (not versions)

    def take_in(self, folder: ClassFolder, assignment: Assignment, source: Path) -> None:
        resolved = source.resolve()
        if resolved == folder.path or any(resolved.is_relative_to(folder.path / own) for own in _OWN_FOLDERS):
            raise InputError(f"{display_name(source)} is a part of the class folder. Name what the students handed in.")
        owners, marker = Owners(folder.students(assignment.lab), assignment), Marker(assignment)
        notes, strays = defaultdict[str, list[str]](list), []
        seen: dict[str, dict[str, str]] = defaultdict(dict)
        for file in files_in(source, skipping=folder.path):
            named = owners.of(file.parts)
            submission, fault = self._read(file, assignment.lab, marker)
            given_to = self._given_to(submission) if submission else None
            owner = named[0] if len(named) == 1 else given_to if not named or given_to in named else None
            if owner is None:
                whose = " or ".join(each.key for each in named)
                whose = f"could be that of {whose}" if named else "matches no student"
                strays.append(f"{file.name}: {f'{fault}, and ' * bool(fault)}its name {whose}.")
            elif stranger := owners.stranger(file.parts, owner):
                advice = f"Enrol them, or if they are {owner.key}, grade the file alone as {owner.key}.ipynb"
                strays.append(f"{file.name}: it is from {stranger}, who is not on the roster. {advice}.")
            elif submission is None:
                notes[owner.key].append(f"{file.name} was not graded: {fault}.")
            elif twin := seen[owner.key].get(submission.digest):
                notes[owner.key].append(f"{file.name} is a duplicate of {twin}.")
            elif len(seen[owner.key]) == MOST_NOTEBOOKS:
                limit = f"the limit is {MOST_NOTEBOOKS} notebooks each at a time. Grade it alone"
                notes[owner.key].append(f"{file.name} was not graded: {limit}.")
            else:
                seen[owner.key][submission.digest] = file.name
                self._keep(owner, file)
                if not named:
                    notes[owner.key].append(f"{file.name} is misnamed. It was recognised by the seed in it.")
        if not (seen or notes or strays):
            raise InputError(f"{display_name(source)} holds no files.")
        self._notes[str(resolved)], self._strays[str(resolved)] = notes, strays
        record = {"students": self._students, "dates": self._dates, "notes": self._notes, "strays": self._strays}
        write_record(self._home / "intake.json", record)

    def _keep(self, owner: Student, file: File) -> None:
        kept = f"{owner.key}/{hashlib.sha256(file.content).hexdigest()[:16]}.ipynb"
        write_whole(self._home / kept, file.content)
        notebooks = self._students.get(owner.key, {}).get("notebooks", [])
        self._students[owner.key] = {"notebooks": sorted({*map(tuple, notebooks), (file.name, kept)}), "notes": []}
        self._dates[kept] = min(self._dates.get(kept, file.date), file.date)

    def _given_to(self, submission: Submission) -> Student | None:
        return next(filter(None, map(self._by_seed.get, submission.seeds)), None)

    def _read(self, file: File, lab: int, marker: Marker) -> tuple[Submission | None, str]:
        if file.fault:
            return None, file.fault
        try:
            submission = parse_submission(file.content)
        except InputError as error:
            return None, str(error).partition(". ")[0].rstrip(".")
        has_answers = marker.recognises(submission.cells)
        if submission.lab not in (None, lab) and not (has_answers and self._by_seed.keys() & submission.seeds):
            return None, f"it is lab {submission.lab}"
        if submission.lab is None and not has_answers:
            return None, f"it has none of lab {lab}'s exercises"
        return submission, ""
