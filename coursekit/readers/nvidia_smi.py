"""`nvidia-smi topo -m` and `nvidia-smi nvlink --status`: how a node's GPUs are wired, and which links are up."""

import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, ClassVar

from coursekit.readers.lines import plural, quoted, speaker, words_of
from coursekit.readers.record import Cited, Record
from coursekit.readers.scanner import ListingScanner

# The matrix says what lies between each pair of GPUs and NICs.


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
class _Grid:
    line: int
    columns: list[str]
    cells: dict[str, list[str]] = field(default_factory=dict)
    rows: dict[str, Cited] = field(default_factory=dict)
    adapters: dict[str, str] = field(default_factory=dict)


class MatrixScanner(ListingScanner[_Grid]):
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
                self.open[host] = _Grid(number, columns)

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
        listing = self.open.setdefault(host, _Grid(number, []))
        if len(listing.rows) < _MOST_DEVICES:
            listing.cells[name], listing.rows[name] = cells, Cited(number, quoted(" ".join([name, *cells])))

    def record(self, listing: _Grid, host: str) -> Record | None:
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
                unread.append(listing.rows[name])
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


# The status says which of each GPU's links are up, and how fast.


_LINK_LINE = re.compile(
    r"\bGPU {1,9}(?P<gpu>\d{1,4}): (?P<name>(?:NVIDIA|Tesla|GeForce|Quadro|TITAN|[A-Z]{1,2}\d{2,3}\b)[^(]{0,80}"
    r"|[^(]{1,80}(?=\(UUID))"
    r"|\bLink {1,9}(?P<link>\d{1,3}):\s{0,40}"
    r"(?:(?P<speed>\d{1,5}(?:[.,]\d{1,9})?) ?GB/s|(?P<down><?inactive|&lt;inactive|$)"
    r"|(?P<up><?active|<?sleep)|(?P<odd>\d))"
    r"|(?P<none>all links are inactive)|(?P<unsupported>not (?:have or )?support NVLink)",
    re.IGNORECASE | re.ASCII,
)


@dataclass
class GpuLinks:
    index: int
    name: str
    line: int
    speeds: dict[int, float | None] = field(default_factory=dict)  # of each active link, in GB/s one way
    inactive: list[Cited] = field(default_factory=list)
    answered: bool = False  # `nvidia-smi -L` prints the same heading, and nothing under it


@dataclass(frozen=True, kw_only=True, repr=False)
class NvlinkStatus(Record):
    kind: ClassVar[str] = "nvlink-status"
    gpus: tuple[GpuLinks, ...]

    @property
    def summary(self) -> dict[str, Any]:
        return {
            "gpus": len(self.gpus),
            "active_links_per_gpu": [len(gpu.speeds) for gpu in self.gpus],
            "link_speeds": sorted({speed for gpu in self.gpus for speed in gpu.speeds.values() if speed}),
            "devices": list(dict.fromkeys(gpu.name for gpu in self.gpus)),
            "host": self.host or None,
        }

    def _describe(self) -> list[str]:
        kinds = Counter((gpu.name, len(gpu.speeds)) for gpu in self.gpus)
        speeds = " and ".join(f"{speed:g}" for speed in self.summary["link_speeds"])
        lines = [
            f"{count} × {name}, with {plural(links, 'active link')} each." for (name, links), count in kinds.items()
        ]
        return [*lines, f"Links run at {speeds} GB/s in each direction."] if speeds else lines


@dataclass
class _LinkListing:
    gpus: list[GpuLinks] = field(default_factory=list)
    unread: list[Cited] = field(default_factory=list)


class NvlinkScanner(ListingScanner[_LinkListing]):
    cues = (r"gpu +0+: ", r"link +0+: ")
    familiar = r"gpu +0+: |link +0+: *(?:$|[0<&]|(?:in)?active|sleep)|links are inactive|support nvlink"

    @property
    def reach(self) -> int:
        return 3 if self.open else 0

    def feed(self, number: int, line: str) -> None:
        host = None
        for found in _LINK_LINE.finditer(line):
            host = speaker(line[: found.start()].removesuffix("NVML: ")) if host is None else host
            if found["gpu"]:
                index = int(found["gpu"])
                if host in self.open and any(gpu.index == index for gpu in self.open[host].gpus[-256:]):
                    self.close(host)
                self.open.setdefault(host, _LinkListing()).gpus.append(GpuLinks(index, quoted(found["name"]), number))
            elif listing := self.open.get(host) or self.open.get(""):
                self._note(listing, found, Cited(number, quoted(line[found.start() : found.start() + 200])))

    def _note(self, listing: _LinkListing, found: re.Match[str], cited: Cited) -> None:
        gpu = listing.gpus[-1]
        gpu.answered = True
        # A web page takes `<inactive>` for a tag and drops it, but a bare "Link 3:" may also be a cut.
        if found["odd"] or found["down"] == "" or (found["speed"] and int(found["link"]) in gpu.speeds):
            listing.unread.append(cited)
        elif found["down"] or found["none"]:
            gpu.inactive.append(cited)
        elif found["link"]:
            gpu.speeds[int(found["link"])] = float(found["speed"].replace(",", ".")) if found["speed"] else None

    def record(self, listing: _LinkListing, host: str) -> Record | None:
        gpus = tuple(listing.gpus)
        if not any(gpu.answered for gpu in gpus):
            return None
        return NvlinkStatus(source=self.source, line=gpus[0].line, unread=tuple(listing.unread), host=host, gpus=gpus)
