"""What several commands' options have in common: declaring them, and reading numbers."""

import re
from typing import Annotated, Any

import typer

PLOT_FORMATS = (".png", ".svg", ".pdf")


def option(text: str, *names: str, metavar: str | None = None) -> Any:
    """An option whose help states its default in words."""
    return typer.Option(*names, help=text, metavar=metavar, show_default=False)


PlacementOption = Annotated[
    str,
    option("On an oversubscribed network: packed (the default), in order leaf by leaf, or scattered.", metavar="HOW"),
]


def without_thousands_commas(number: str) -> str:
    return re.sub(r",(?=\d{3}\b)", "", number)
