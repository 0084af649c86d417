"""`nvidia-smi nvlink --status`: which of each GPU's links are up, and how fast."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, ClassVar

from coursekit.readers.lines import plural, quoted, speaker
from coursekit.readers.record import Cited, Record, UnreadLine
from coursekit.readers.scanning import ListingScanner

_LINE = re.compile(
    r"\bGPU {1,9}(?P<gpu>\d{1,4}): (?P<name>(?:NVIDIA|Tesla|GeForce|Quadro|TITAN|[A-Z]{1,2}\d{2,3}\b)[^(]{0,80}"
    r"|[^(]{1,80}(?=\(UUID))"
    r"|\bLink {1,9}(?P<link>\d{1,3}):\s{0,40}"
    r"(?:(?P<speed>\d{1,5}(?:[.,]\d{1,9})?) ?GB/s|(?P<down><?inactive|&lt;inactive|$)"
    r"|(?P<up><?active|<?sleep)|(?P<odd>\d))"
    r"|(?P<none>all links are inactive)|(?P<unsupported>not (?:have or )?support NVLink)",
    re.IGNORECASE | re.ASCII,
)


@dataclass
class Gpu:
    index: int
    name: str
    line: int
    speeds: dict[int, float | None] = field(default_factory=dict)  # of each active link, in GB/s one way
    inactive: list[Cited] = field(default_factory=list)
    answered: bool = False  # `nvidia-smi -L` prints the same heading, and nothing under it


@dataclass(frozen=True, kw_only=True, repr=False)
class NvlinkStatus(Record):
    kind: ClassVar[str] = "nvlink-status"
    gpus: tuple[Gpu, ...]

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
class _Listing:
    gpus: list[Gpu] = field(default_factory=list)
    unread: list[UnreadLine] = field(default_factory=list)


class NvlinkScanner(ListingScanner[_Listing]):
    cues = (r"gpu +0+: ", r"link +0+: ")
    familiar = r"gpu +0+: |link +0+: *(?:$|[0<&]|(?:in)?active|sleep)|links are inactive|support nvlink"

    @property
    def reach(self) -> int:
        return 3 if self.open else 0

    def feed(self, number: int, line: str) -> None:
        host = None
        for found in _LINE.finditer(line):
            host = speaker(line[: found.start()].removesuffix("NVML: ")) if host is None else host
            if found["gpu"]:
                index = int(found["gpu"])
                if host in self.open and any(gpu.index == index for gpu in self.open[host].gpus[-256:]):
                    self.close(host)
                self.open.setdefault(host, _Listing()).gpus.append(Gpu(index, quoted(found["name"]), number))
            elif listing := self.open.get(host) or self.open.get(""):
                self._note(listing, found, Cited(number, quoted(line[found.start() : found.start() + 200])))

    def _note(self, listing: _Listing, found: re.Match[str], cited: Cited) -> None:
        gpu = listing.gpus[-1]
        gpu.answered = True
        # A web page takes `<inactive>` for a tag and drops it, but a bare "Link 3:" may also be a cut.
        if found["odd"] or found["down"] == "" or (found["speed"] and int(found["link"]) in gpu.speeds):
            listing.unread.append(UnreadLine(*cited))
        elif found["down"] or found["none"]:
            gpu.inactive.append(cited)
        elif found["link"]:
            gpu.speeds[int(found["link"])] = float(found["speed"].replace(",", ".")) if found["speed"] else None

    def record(self, listing: _Listing, host: str) -> Record | None:
        gpus = tuple(listing.gpus)
        if not any(gpu.answered for gpu in gpus):
            return None
        return NvlinkStatus(source=self.source, line=gpus[0].line, unread=tuple(listing.unread), host=host, gpus=gpus)
