from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.service.ui.helpers import create_gallery_index
from tests.support.service import run_service
from tests.support.websites import Website

expect.set_options(timeout=15_000)


@pytest.fixture(scope="session")
def external_site():
    """A server whose URL appears in documents, and that must receive no request."""
    with Website() as site:
        yield site
    assert site.paths == []


@pytest.fixture(scope="session")
def service_url(external_site, tmp_path_factory):
    """The URL of a service on the gallery, in an embedded index."""
    directory = tmp_path_factory.mktemp("gallery")
    target = create_gallery_index(directory / "photos.db", directory, external_site.url)
    with run_service(target, "--budget", 30) as service:
        yield service.url


@pytest.fixture
def open_page(browser):
    """A function that opens a URL in a new browser profile.

    A console error, an alert or a request to another origin fails the test. `expected_failures` lists the HTTP
    statuses and network errors that the test causes, which the browser logs itself.
    """
    violations = []

    def open_url(url, expected_failures=(), **context_options):
        def check_console_message(message):
            has_expected_code = any(str(code) in message.text for code in expected_failures)
            is_expected = "Failed to load resource" in message.text and has_expected_code
            if message.type in ("error", "warning") and not is_expected:
                violations.append(message.text)

        def check_request(request):
            if urlsplit(request.url.removeprefix("blob:")).port != urlsplit(url).port:
                violations.append(request.url)

        def dismiss_alert(alert):
            violations.append(alert.message)
            alert.dismiss()

        page = stack.enter_context(browser.new_context(**context_options)).new_page()
        page.on("console", check_console_message)
        page.on("pageerror", lambda error: violations.append(error))
        page.on("dialog", dismiss_alert)
        page.on("request", check_request)
        page.goto(url)
        return page

    with ExitStack() as stack:
        yield open_url
    assert violations == []
