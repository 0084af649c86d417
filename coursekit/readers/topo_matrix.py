"""`nvidia-smi topo -m`: what lies between each pair of GPUs and NICs."""

import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, ClassVar

from coursekit.readers.lines import plural, quoted, speaker, words_of
from coursekit.readers.record import Cited, Record, UnreadLine
from coursekit.readers.scanning import ListingScanner

# Nearest first. SOC is the old name for SYS.
PCIE_PATHS = ("PIX", "PXB", "C2C", "PHB", "NODE", "SYS")
_CELL = re.compile(r"X|NV\d{1,3}|PIX|PXB|PHB|NODE|SYS|SOC|C2C", re.ASCII | re.IGNORECASE)
_GPU = re.compile(r"GPU\d{1,3}", re.ASCII | re.IGNORECASE)
_DEVICE = re.compile(r"[A-Za-z][\w.-]{0,40}\d\w{0,9}", re.ASCII)
# The header is underlined, and a paste often keeps the code without its escape character.
_UNDERLINE = re.compile(r"[^\x00-\x7f]?\[[04]m")
_LEGEND = re.compile(r"\b(NIC\d{1,3}):\s{1,9}([\w.:-]{1,64})")
_PEER_STATUS = re.compile(r"\bX[\s|]{1,40}(?:OK|[CGT]?NS|U|DR)\b")
_MOST_DEVICES = 512


@dataclass(frozen=True, kw_only=True, repr=False)
class TopoMatrix(Record):
    kind: ClassVar[str] = "topo-matrix"
    gpus: tuple[str, ...]
    nics: tuple[str, ...]
    paths: dict[tuple[str, str], str]
    rows: dict[str, Cited]
    adapters: dict[str, str]  # NIC0 is mlx5_0

    def path(self, one: str, other: str) -> str | None:
        return self.paths.get((one, other)) or self.paths.get((other, one))

    def nvlinks(self, one: str, other: str) -> int:
        path = self.path(one, other) or ""
        return int(path[2:]) if path.startswith("NV") else 0

    @property
    def summary(self) -> dict[str, Any]:
        pairs = [self.path(one, other) for index, one in enumerate(self.gpus) for other in self.gpus[:index]]
        return {
            "gpus": len(self.gpus),
            "nics": len(self.nics),
            "link_gpu0_gpu1": self.path("GPU0", "GPU1"),
            "gpu_pairs": dict(Counter(filter(None, pairs))),
            "host": self.host or None,
        }

    def _describe(self) -> list[str]:
        pairs = ", ".join(f"{count} {path}" for path, count in self.summary["gpu_pairs"].items())
        counts = f"{plural(len(self.gpus), 'GPU')} and {plural(len(self.nics), 'NIC')}."
        return [counts, f"Pairs of GPUs: {pairs}."] if pairs else [counts]


@dataclass
class _Listing:
    line: int
    columns: list[str]
    cells: dict[str, list[str]] = field(default_factory=dict)
    rows: dict[str, Cited] = field(default_factory=dict)
    adapters: dict[str, str] = field(default_factory=dict)


class MatrixScanner(ListingScanner[_Listing]):
    cues = (r"gpu0+ +(?:gpu0|nic0|cpu aff|x\b|nv0|pix|pxb|phb|node|sys|soc|[a-z]\w{1,20}0)",)
    familiar = (
        r"gpu0+ +(?:gpu0|nic0|cpu aff|[a-z]\w{1,20}0)|0\w* +(?:x|nv0+|pix|pxb|phb|node|sys|soc|c0c)\b|legend:"
        r"|nic0+: |= +(?:self|connection trav)"
    )

    def feed(self, number: int, line: str) -> None:
        words = words_of(_UNDERLINE.sub(" ", line[:10_000]).replace("**", ""))
        first = next((index for index, word in enumerate(words) if index and _CELL.fullmatch(word)), None)
        if first and _DEVICE.fullmatch(words[first - 1]):
            self._row(
                number, line, words[first - 1], [cell.upper() for cell in takewhile(_CELL.fullmatch, words[first:])]
            )
        elif legend := _LEGEND.search(line):
            if listing := self.open.get(speaker(line[: legend.start()])):
                listing.adapters[legend[1]] = legend[2]
        elif (start := next((index for index, word in enumerate(words) if _GPU.fullmatch(word)), None)) is not None:
            columns = [_named(word) for word in takewhile(_DEVICE.fullmatch, words[start:][:_MOST_DEVICES])]
            if len(columns) > 1 or "affinity" in line.lower():
                host = speaker(line.partition(words[start])[0])
                self.close(host)
                self.open[host] = _Listing(number, columns)

    def _row(self, number: int, line: str, word: str, cells: list[str]) -> None:
        host, name = speaker(line.partition(word)[0]), _named(word)
        if host in self.open and name in self.open[host].rows:
            self.close(host)
        if cells == ["X"] and _PEER_STATUS.search(line):  # the same grid, from `topo -p2p`
            self.open.pop(host, None)
            return
        if len(cells) == 1 and not _GPU.fullmatch(name):  # prose
            return
        if host not in self.open and not (_GPU.fullmatch(name) and "X" in cells and len(cells) > 1):
            return
        listing = self.open.setdefault(host, _Listing(number, []))
        if len(listing.rows) < _MOST_DEVICES:
            listing.cells[name], listing.rows[name] = cells, Cited(number, quoted(" ".join([name, *cells])))

    def record(self, listing: _Listing, host: str) -> Record | None:
        if not listing.rows:
            return None
        # Without a header, or past the end of one that was cut, the columns are in the order of the rows.
        names = list(dict.fromkeys([*listing.columns, *listing.rows]))
        paths: dict[tuple[str, str], str] = {}
        unread = []
        for name, cells in listing.cells.items():
            own = names.index(name)
            shifted = "X" in cells[:own] or cells[own : own + 1] not in ([], ["X"])
            if shifted or len(cells) < len(listing.columns):
                unread.append(UnreadLine(*listing.rows[name]))
            if not shifted:
                paths |= {(name, other): cell.replace("SOC", "SYS") for other, cell in zip(names, cells, strict=False)}
        return TopoMatrix(
            source=self.source,
            line=listing.line,
            unread=tuple(unread),
            host=host,
            gpus=tuple(name for name in names if _GPU.fullmatch(name)),
            nics=tuple(name for name in names if not _GPU.fullmatch(name)),
            paths=paths,
            rows=listing.rows,
            adapters=listing.adapters,
        )


def _named(word: str) -> str:
    return word.upper() if word[:3].upper() in ("GPU", "NIC") else word
