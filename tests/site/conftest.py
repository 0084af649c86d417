from urllib.parse import urlsplit

import pytest
from sample_course import generated_course, shared_folder

from coursekit.publishing.files import SITE


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    return generated_course(tmp_path_factory)


@pytest.fixture(scope="session")
def sample_site(sample, tmp_path_factory):
    from coursekit.publishing.site import build_site

    with shared_folder(tmp_path_factory, "sample-site") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("COURSEKIT_REPOSITORY", "https://github.com/OWNER/NAME")
        assert build_site(sample, folder / "html")
    return folder / "html"


@pytest.fixture(scope="session")
def project_site(project, tmp_path_factory):
    """What `make book` has built. It is built again only if it is out of date."""
    from coursekit.publishing.site import build_site

    with shared_folder(tmp_path_factory, "project-site"):
        assert build_site(project, project / SITE)
    return project / SITE


@pytest.fixture
def page(chromium):
    """A page whose `problems` lists console errors, and requests to other hosts, which are not sent."""
    from playwright.sync_api import sync_playwright

    def on_request(request):
        if urlsplit(request.url).hostname not in ("127.0.0.1", None):
            page.problems.append(f"{page.url} asked for {request.url}")

    def on_console(message):
        # The browser asks for that by itself, on the page that only redirects.
        if message.type == "error" and not message.location["url"].endswith("/favicon.ico"):
            page.problems.append(f"{page.url}: {message.text} ({message.location['url']})")

    # One browser for each test: while Playwright runs, it holds the thread's event loop.
    with sync_playwright() as playwright:
        # Not Playwright's routes, which turn off the cache, so that every page would compile MathJax again.
        only_loopback = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=chromium, args=only_loopback)
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.problems = []
        page.set_default_timeout(90_000)
        page.on("request", on_request)
        page.on("console", on_console)
        page.on("pageerror", lambda error: page.problems.append(f"{page.url}: {error}"))
        yield page
