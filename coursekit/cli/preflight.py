"""`coursekit preflight` and `coursekit seat`: check a node for a room of learners, and start one of them."""

import os
from typing import Annotated

import typer

from coursekit.cli.doctor import show_findings

_Gpus = Annotated[
    int | None, typer.Option(metavar="N", help="Deal the seats among groups of this many GPUs. Default: all share all.")
]


def preflight(
    learners: Annotated[int, typer.Option(metavar="N", help="How many seats will be in use.")] = 30,
    gpus: _Gpus = None,
    grading: Annotated[bool, typer.Option("--grading", help="Also check what `coursekit grade` needs.")] = False,
    quick: Annotated[bool, typer.Option("--quick", help="Leave out the rehearsal of all learners at once.")] = False,
) -> None:
    """Check that this machine can carry a workshop.

    It ends by starting ranks for every learner at once. It exits 1 if something would stop the day.
    """
    from coursekit.classroom.preflight import examine
    from coursekit.classroom.seats import seats

    levels = show_findings(examine(seats(learners, gpus, os.environ), grading=grading, quick=quick))
    room = f"{learners} learner{'s' if learners > 1 else ''}"
    if problems := levels["problem"]:
        typer.echo(f"\nNot ready for {room}: {problems} problem{'s' if problems > 1 else ''} to fix.")
        raise typer.Exit(1)
    typer.echo(f"\nReady for {room}" + (", but see the warnings above." if levels["warning"] else "."))


def seat(
    number: Annotated[int, typer.Argument(metavar="NUMBER", help="The seat that your instructor gave you.")],
    gpus: _Gpus = None,
) -> None:
    """Start your own JupyterLab on a workshop's shared node.

    It uses ports 18000 + NUMBER for the book and 19000 + NUMBER for JupyterLab, and keeps your work in ~/seat-NUMBER.
    """
    from coursekit.classroom.seats import seats, take_seat

    take_seat(seats(number, gpus, os.environ)[-1])
