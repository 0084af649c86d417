"""What several commands' options have in common: declaring them, and reading numbers."""

import re
from typing import Any

import typer

PLOT_FORMATS = (".png", ".svg", ".pdf")


def option(text: str, *names: str, metavar: str | None = None) -> Any:
    """An option whose help states its default in words."""
    return typer.Option(*names, help=text, metavar=metavar, show_default=False)


def without_thousands_commas(number: str) -> str:
    return re.sub(r",(?=\d{3}\b)", "", number)
