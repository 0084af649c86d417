"""The CSV that rccl-tests writes (-Z csv). It has the fields of the JSON form, so it is read through that."""

import csv
import re

from coursekit.readers.embedded_json import Document
from coursekit.readers.nccl_tests.json_forms import read_rccl_tests
from coursekit.readers.record import Record
from coursekit.readers.scanning import Scanner

_HEADER = re.compile(r"([,;\t])[ \"]{0,9}inplace[ \"]{0,9}(?:\1|$)", re.IGNORECASE)
_JSON_NAMES = {
    "collective": "name",
    "inplace": "inPlace",
    "algbw": "algBw",
    "busbw": "busBw",
    "gpusperrank": "gpusPerRank",
}


class RcclCsvScanner(Scanner):
    cues = ("inplace",)
    familiar = r"inplace|0\"?[,; ]+\"?0+[.,]0+"

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self.names: list[str] = []
        self.delimiter = ","
        self.halves: list[Document] = []

    @property
    def reach(self) -> int:
        return 10**9 if self.names else 0

    def feed(self, number: int, line: str) -> None:
        if (header := _HEADER.search(line)) and "busbw" in line.lower():
            self.finish()
            self.delimiter = header[1]
            self.names = [_JSON_NAMES.get(name.lower(), name.lower()) for name in self._cells(line)]
        elif self.names and self.delimiter in line and (cells := self._cells(line)):
            # Some builds write a column of nodes that the header lacks, so cells are matched from the right.
            fields = dict(zip(reversed(self.names), reversed(cells), strict=False))
            if len(cells) > len(self.names):
                fields["name"] = cells[1]
            if self.delimiter == ";":
                fields = {name: cell.replace(",", ".") for name, cell in fields.items()}
            self.halves.append(Document(fields, number, 0, 0))
        elif line.strip(f" {self.delimiter}"):
            self.finish()

    def finish(self) -> list[Record]:
        if self.halves:
            self.records += read_rccl_tests(self.halves, self.source)
        self.names, self.halves = [], []
        return self.records

    def _cells(self, line: str) -> list[str]:
        cells = next(csv.reader([line[:2000].rstrip(f" {self.delimiter}")], delimiter=self.delimiter), [])
        return [cell.strip().strip('"') for cell in cells]
