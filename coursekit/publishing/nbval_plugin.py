"""A pytest plugin that has nbval check the numbers in a notebook's prose, in the kernel that runs its cells."""

from collections import defaultdict
from collections.abc import Generator
from typing import Any

import pytest

from coursekit.publishing.computed_numbers import with_prose_cells


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: Any) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    if report.passed and hasattr(collector, "nb") and (cells := with_prose_cells(collector.nb)) != collector.nb.cells:
        items: dict[str, Any] = {item.cell.id: item for item in report.result}  # type: ignore[union-attr]
        code = (cell for cell in cells if cell.cell_type == "code")
        report.result = [items.get(cell.id) or _item(collector, cell, number) for number, cell in enumerate(code)]
    return report


def _item(collector: Any, cell: Any, number: int) -> Any:
    from nbval.plugin import IPyNbCell, find_metadata_tags

    options = defaultdict(bool, {"check": True, **dict(find_metadata_tags(cell.metadata))})
    return IPyNbCell.from_parent(collector, name=f"Prose {cell.id}", cell_num=number, cell=cell, options=options)
