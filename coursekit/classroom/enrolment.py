"""Which rows of a roster are students already in the class. Nobody is overwritten, and nobody enrolled twice."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import asdict, replace
from difflib import SequenceMatcher
from itertools import count

from coursekit.classroom.roster import IDENTIFIERS, Student, bare, words
from coursekit.errors import InputError
from coursekit.textfiles import printable

_NO_MATCH, _BY_NAME, _LIKELY, _CERTAIN = range(4)


def merged(
    known: list[Student], listed: list[Student], tell: Callable[[str], None] = lambda _: None
) -> tuple[list[Student], list[Student]]:
    """The whole class, and those listed. Someone already known keeps their key, whichever export lists them now."""
    everyone, matches, found = {student.key: student for student in known}, _matches(known, listed), []
    for student in listed:
        if old := matches.get(student):
            student = _updated(old, student)
            if changed := [field for field in ("name", *IDENTIFIERS) if _is_changed(field, old, student)]:
                now = ", ".join(f"{field} {getattr(student, field)}" for field in changed)
                tell(f"{old.label} is already in the class, and now has the {now}.")
        elif student.key in everyone:
            keys = (f"{student.key}-{number}" for number in count(2))
            student = replace(student, key=next(key for key in keys if key not in everyone))
        everyone[student.key] = student
        found.append(student)
    return list(everyone.values()), found


def _matches(known: list[Student], listed: list[Student]) -> dict[Student, Student]:
    """The surest pairs are made first. What two students share, such as an office's email, tells nothing."""
    counts = [Counter(clue for student in students for clue in _clues(student)) for students in (known, listed)]
    shared = {clue for each in counts for clue, students in each.items() if students > 1}
    holders: dict[str, list[Student]] = defaultdict(list)
    for old in known:
        for clue in _clues(old) - shared | {old.key, old.id, old.canvas_id}:
            holders[clue].append(old)
    pairs = [
        (_likeness(old, new, shared), old, new)
        for new in listed
        for old in dict.fromkeys(
            old for clue in sorted({*_clues(new), new.key, new.id} - {""}) for old in holders[clue]
        )
    ]
    matches: dict[Student, Student] = {}
    taken: set[Student] = set()
    for likeness, old, new in sorted(pairs, key=lambda pair: -pair[0]):
        if likeness == _NO_MATCH or new in matches:
            continue
        if old not in taken:
            matches[new] = old
            taken.add(old)
        elif likeness == _CERTAIN:
            raise InputError(f"two rows of this roster both match {old.key}, who is already in the class.")
    return matches


def _likeness(old: Student, new: Student, shared: set[str]) -> int:
    both = {field: (bare(getattr(old, field)), bare(getattr(new, field))) for field in IDENTIFIERS}
    differing = {field for field, (was, now) in both.items() if was and now and was != now}
    agreeing = {field for field, (was, now) in both.items() if was and was == now and was not in shared}
    was, now = set(words(old.name)), set(words(new.name))
    # A middle name may come and go, and a misspelling be mended. A shared surname alone shows nothing.
    is_respelt = not differing and SequenceMatcher(None, _name(old), _name(new)).ratio() > 0.93
    is_other_name = not (was <= now or now <= was or is_respelt)
    is_same_name = bool(was) and was == now
    if "canvas_id" in agreeing:
        return _CERTAIN
    if new.id and new.id.casefold() == old.id.casefold():
        if is_other_name and not agreeing - {"id"}:
            raise _used_twice(old, new, "id")
        return _CERTAIN
    if differing - {"email"} and not is_same_name:
        return _NO_MATCH
    if is_other_name and len(agreeing) == 1 and not new.id:
        raise _used_twice(old, new, *agreeing)
    if agreeing - {"id"} and (len(agreeing) > 1 or not is_other_name):
        return _LIKELY
    # An ID that has lost its zeros, or one system's username that is another's ID or email.
    if not is_other_name and (_identifiers(old) & _identifiers(new)) - shared and (is_same_name or not differing):
        return _LIKELY
    is_alone = bool(now) and _name(new) not in shared and _name(new) == _name(old)
    return _BY_NAME if not (differing or is_other_name) and (is_alone or new.key == old.key) else _NO_MATCH


def _used_twice(old: Student, new: Student, field: str) -> InputError:
    cause = f"this roster gives {new.name} the {field} {getattr(new, field)}, which is {old.name}'s"
    return InputError(
        f"{printable(cause)}. Give each an ID of their own. If they are one person, leave the name empty."
    )


def _updated(old: Student, new: Student) -> Student:
    given = {field: text for field, text in asdict(new).items() if text and field != "key"}
    # The zeros that a spreadsheet has dropped are part of the ID that an LMS knows.
    unpadded = [field for field in IDENTIFIERS if getattr(old, field).lstrip("0") == getattr(new, field).lstrip("0")]
    return replace(old, **given | {field: max(getattr(old, field), getattr(new, field), key=len) for field in unpadded})


def _is_changed(field: str, old: Student, new: Student) -> bool:
    was, now = (sorted(words(bare(getattr(each, field)))) for each in (old, new))
    return bool(was) and was != now


def _identifiers(student: Student) -> set[str]:
    return {bare(getattr(student, field)) for field in IDENTIFIERS} - {""}


def _name(student: Student) -> str:
    return ", ".join(["name", *sorted(words(student.name))])


def _clues(student: Student) -> set[str]:
    return _identifiers(student) | ({_name(student)} if student.name else set())
