"""The book on paper: the site's pages, joined into one document with a table of contents, and printed by Chromium."""

import io
import posixpath
import sys
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

import jinja2
import yaml
from bs4 import BeautifulSoup, Tag
from playwright.sync_api import Error, sync_playwright
from playwright.sync_api import Page as BrowserPage
from pypdf import PdfReader
from sphinx_external_toc.parsing import parse_toc_yaml

from coursekit.errors import InputError
from coursekit.publishing.servers import site_server
from coursekit.publishing.site import listed_pages
from coursekit.saving import write_whole

_OLDEST_CHROMIUM = 131  # the first to print page numbers from a style sheet
_TEXT_WIDTH = 642  # pixels: A4 less the margins of book.css

_MANUAL = "book/manual/"
_SCREEN_ONLY = ".headerlink, .toctree-wrapper, .text_html:has(> .explorer), script, .colab-button"


@dataclass(frozen=True)
class Page:
    anchor: str
    title: str
    part: str  # on the page that opens one; otherwise empty
    sections: list[tuple[str, str]]  # anchors and titles
    html: str

    @property
    def running_head(self) -> str:
        """The title, escaped for a string in CSS."""
        return "".join(f"\\{ord(letter):06x}" for letter in self.title)


def print_book(root: Path, site: Path, destination: Path, chromium: str) -> int:
    """Returns the count of pages. After a failure, the old PDF is still there."""
    html = _book_html(root, site)
    print("Printing the book", file=sys.stderr, flush=True)
    try:
        with site_server(site) as address, sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium)
            if int(browser.version.split(".")[0]) < _OLDEST_CHROMIUM:
                raise InputError(f"the PDF needs Chromium {_OLDEST_CHROMIUM} or later, not {browser.version}.")
            page = browser.new_page(viewport={"width": _TEXT_WIDTH, "height": 900})
            page.emulate_media(media="print")
            page.route(address, lambda route: route.fulfill(body=html, content_type="text/html"))
            page.goto(address, timeout=0)
            if faults := page.evaluate("prepare()"):
                raise InputError("\n".join(["the PDF would not be readable:", *faults]))
            document = _print_with_contents(page)
    except Error as error:
        raise InputError(f"{chromium} could not print the book: {error.message.splitlines()[0]}") from None
    write_whole(destination, document)
    return len(PdfReader(destination).pages)


def _print_with_contents(page: BrowserPage) -> bytes:
    """Chromium cannot say on which page a heading falls until it has printed it, so it prints twice."""
    draft = PdfReader(io.BytesIO(page.pdf(prefer_css_page_size=True)))
    numbers = {
        name.lstrip("/"): (draft.get_destination_page_number(place) or 0) + 1
        for name, place in draft.named_destinations.items()
    }
    page.evaluate("numberContents", numbers)
    return page.pdf(prefer_css_page_size=True, print_background=True, outline=True, tagged=True)


def _book_html(root: Path, site: Path) -> str:
    """Addresses in the result are relative to `site`."""
    printed = _printed(root)
    pages = [_page(site, name, part, [*printed]) for name, part in printed.items()]
    settings = yaml.safe_load((root / "_config.yml").read_text(encoding="utf-8-sig"))
    templates = jinja2.Environment(loader=jinja2.PackageLoader("coursekit.publishing"), autoescape=True)
    return templates.get_template("book.html").render(pages=pages, settings=settings)


def _printed(root: Path) -> dict[str, str]:
    """The pages to print, each with the caption of the part that it opens. The manual's parts are left out whole."""
    printed = {name: "" for name in listed_pages(root) if not name.startswith(_MANUAL)}
    for part in parse_toc_yaml(root / "_toc.yml").root.subtrees:
        names = [posixpath.splitext(file)[0] for file in part.files()]
        if names and names[0] in printed:
            printed[names[0]] = part.caption or ""
        else:
            printed = {name: caption for name, caption in printed.items() if name not in names}
    return printed


def _page(site: Path, name: str, part: str, printed: list[str]) -> Page:
    path = site / f"{name}.html"
    article = BeautifulSoup(path.read_bytes(), "html.parser").article if path.exists() else None
    if article is None or article.h1 is None:
        raise InputError(f"{path} is not a page of the built site. Run `make book`.")
    for each in article.select(_SCREEN_ONLY):
        each.decompose()
    _unfold(article)
    _readdress(article, name, printed)
    headings = article.select("section > h2") if Path(name).name[0].isdigit() and name.startswith("book/") else []
    sections = [(str(each.parent["id"]), each.get_text()) for each in headings if each.parent]
    return Page(_anchor(name), article.h1.get_text(), part, sections, article.decode_contents())


def _unfold(article: Tag) -> None:
    """Answers, hints and outputs are printed. Code that the site folds away is not."""
    for each in article.select("details.above-input, details.admonition > summary"):
        each.extract()
    # An emptied cell would let the page break between a heading and its text.
    for each in article.select("div.cell:not(:has(*))"):
        each.extract()
    for each in article.select("details"):
        each.name, each["class"] = "div", "" if each.has_attr("class") else "fold"
    for each in article.select("summary"):
        each.name, each["class"] = "p", "fold-title"


def _readdress(article: Tag, name: str, printed: list[str]) -> None:
    folder = posixpath.dirname(name)
    for each in article.select("[id]"):
        each["id"] = _anchor(name, str(each["id"]))
    for image in article.select("img[src]:not([src*=':'])"):
        image["src"] = posixpath.normpath(posixpath.join(folder, str(image["src"])))
    for link in article.select("a[href]"):
        address = urlsplit(str(link["href"]))
        if address.scheme:
            continue
        target = (
            posixpath.normpath(posixpath.join(folder, address.path)).removesuffix(".html") if address.path else name
        )
        if target in printed:
            link["href"] = "#" + _anchor(target, unquote(address.fragment))
        else:
            link.unwrap()


def _anchor(page: str, fragment: str = "") -> str:
    """Pages share ids such as `problems`, so each takes its page's name."""
    return page.replace("/", "-") + (f"--{fragment}" if fragment else "")
