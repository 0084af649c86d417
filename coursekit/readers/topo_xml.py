"""The topology that NCCL or RCCL detected (NCCL_TOPO_DUMP_FILE) or was given (NCCL_TOPO_FILE)."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, ClassVar
from xml.sax import SAXParseException
from xml.sax.handler import ContentHandler
from xml.sax.xmlreader import AttributesImpl

from defusedxml import DefusedXmlException, sax

from coursekit.errors import InputError
from coursekit.readers.lines import plural, quoted, without_launcher_tags
from coursekit.readers.record import Cited, Record
from coursekit.readers.scanner import Scanner

MAX_XML_SIZE = 5_000_000
MAX_DEPTH = 100

_START = re.compile(r"<system(?:\s{1,9}version\s?=\s?[\"']\d{1,3}[\"'])?\s{0,9}>")
# NCCL's own parser lets a comment hold `--`, which XML does not.
_COMMENT = re.compile(r"<!--.*?(?:-->|\Z)", re.DOTALL)
_GPU_CLASSES, _NIC_CLASSES = ("0x03", "0x12"), ("0x02",)


@dataclass(frozen=True, eq=False)
class Element:
    tag: str
    line: int
    attributes: dict[str, str]
    parent: "Element | None"

    @property
    def ancestors(self) -> list["Element"]:
        """Nearest first."""
        return [self.parent, *self.parent.ancestors] if self.parent else []

    def number(self, attribute: str) -> float | None:
        """The number with which an attribute starts, as in `16.0 GT/s PCIe`."""
        found = re.match(r"\d{1,9}(?:\.\d{1,9})?", self.attributes.get(attribute, ""), re.ASCII)
        return float(found[0]) if found else None


@dataclass(frozen=True, kw_only=True, repr=False)
class TopologyXml(Record):
    kind: ClassVar[str] = "nccl-topo-xml"
    elements: tuple[Element, ...]

    def tagged(self, tag: str) -> list[Element]:
        return [element for element in self.elements if element.tag == tag]

    @property
    def gpus(self) -> list[Element]:
        """Their `pci` elements. A file that is given to NCCL may tell them only by class."""
        return self._devices("gpu", _GPU_CLASSES)

    @property
    def nics(self) -> list[Element]:
        return self._devices("nic", _NIC_CLASSES)

    def _devices(self, tag: str, classes: tuple[str, ...]) -> list[Element]:
        holders = {element.parent for element in self.tagged(tag)}
        return [
            pci for pci in self.tagged("pci") if pci in holders or pci.attributes.get("class", "").startswith(classes)
        ]

    @property
    def summary(self) -> dict[str, Any]:
        counts = Counter(element.tag for element in self.elements)
        return {
            "cpus": counts["cpu"],
            "pci_devices": counts["pci"],
            "gpus": len(self.gpus),
            "nics": len(self.nics),
            "network_ports": counts["net"],
            "gpu_links": sum(int(link.number("count") or 0) for link in self.tagged("nvlink") + self.tagged("xgmi")),
        }

    def _describe(self) -> list[str]:
        summary = self.summary
        nouns = {"cpus": "NUMA node", "pci_devices": "PCI device", "gpus": "GPU", "nics": "NIC"}
        return [", ".join(plural(summary[key], noun) for key, noun in nouns.items()) + "."]


class TopologyXmlScanner(Scanner):
    cues = (r"<system[ >]", r"<!entity")
    familiar = r"</?(?:system|cpu|pci|gpu|nic|net|nvlink|xgmi|c0c|pcilink)\b"
    opening = r"<system[ >]"

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self.lines: list[str] = []
        self.first_line = self.size = 0
        self.entity_line: int | None = None

    @property
    def reach(self) -> int:
        return MAX_XML_SIZE if self.lines else 0

    def feed(self, number: int, line: str) -> None:
        if "<!ENTITY" in line:
            self.entity_line = self.entity_line or number
        if start := _START.search(line):
            self.finish()
            self.first_line, line = number, line[start.start() :]
        elif not self.lines:
            return
        if self.entity_line:
            raise InputError(f"line {self.entity_line}: XML entities are not allowed. NCCL's topology files have none.")
        self.lines.append(without_launcher_tags(line))
        self.size += len(line) + 1
        if self.size > MAX_XML_SIZE:
            raise InputError(f"line {self.first_line}: this XML runs past the limit of {MAX_XML_SIZE // 10**6} MB.")
        if "</system>" in line or "```" in line:
            self.finish()

    def finish(self) -> list[Record]:
        text, end, _ = "\n".join(self.lines).partition("</system>")
        text = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text) + end
        self.lines, self.size = [], 0
        if "<cpu" not in text:
            return self.records
        handler, unread = _Handler(self.first_line), []
        try:
            sax.parseString(text.encode(errors="replace"), handler, forbid_dtd=True)
        except (SAXParseException, DefusedXmlException) as error:
            line = self.first_line + (error.getLineNumber() or 1) - 1 if isinstance(error, SAXParseException) else None
            unread.append(Cited(line or self.first_line, "the XML is damaged or cut short; the rest was not read."))
        elements = tuple(handler.elements)
        self.records.append(
            TopologyXml(source=self.source, line=self.first_line, unread=tuple(unread), elements=elements)
        )
        return self.records


class _Handler(ContentHandler):
    def __init__(self, first_line: int) -> None:
        super().__init__()
        self.first_line = first_line
        self.elements: list[Element] = []
        self.open: list[Element] = []

    def setDocumentLocator(self, locator: Any) -> None:
        self.locator = locator

    def startElement(self, name: str, attrs: AttributesImpl) -> None:
        line = self.first_line + self.locator.getLineNumber() - 1
        if len(self.open) >= MAX_DEPTH:
            raise InputError(f"line {line}: this XML is nested deeper than the limit of {MAX_DEPTH} levels.")
        attributes = {key: quoted(value) for key, value in attrs.items()}
        self.open.append(Element(name, line, attributes, self.open[-1] if self.open else None))
        self.elements.append(self.open[-1])

    def endElement(self, name: str) -> None:
        self.open.pop()
