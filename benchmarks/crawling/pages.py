"""Compares the extractor with Chromium on saved real pages: figure captions, placeholders and image URLs.

Chromium is the reference for which figures a page has. It receives the page from memory, and all other requests are
aborted.
"""

import re
import shutil
import sys
import time
from collections import Counter
from pathlib import Path

from bs4 import BeautifulSoup
from playwright.sync_api import sync_playwright

from benchmarks import describe_cpu, get_data_directory
from es_acg.crawlers.extractors.dom import FlatDom
from es_acg.crawlers.extractors.images import find_image_elements
from es_acg.crawlers.extractors.page import parse_page
from es_acg.net.urls import normalize_url

PAGE_URL = "http://saved.invalid/page/"
CONTENT_TYPE = "text/html; charset=utf-8"
OFFLINE_FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-background-networking", "--no-proxy-server"]
IMAGES_ONLY_POLICY = "default-src 'none'; img-src * data:; sandbox allow-same-origin"
LIST_CAPTIONS_SCRIPT = """() => [...document.querySelectorAll("figure")].flatMap(figure => {
    const selectElements = selector =>
        [...figure.querySelectorAll(selector)].filter(element => element.closest("figure") == figure);
    const [caption] = selectElements("figcaption");
    caption?.querySelectorAll("script, style, svg, button").forEach(element => element.remove());
    return selectElements("img").length && caption?.textContent.trim() ? [caption.textContent] : [];
})"""
LIST_IMAGE_URLS_SCRIPT = "() => [...document.images].map(image => image.currentSrc)"
PLACEHOLDER_URL = re.compile(r"(?i)^data:|placeholder|spacer|lazy-?load|(blank|pixel|loading|transparent|1x1)\.|%7[BD]")


class OfflineTab:
    def __init__(self, browser) -> None:
        self.page = browser.new_page(java_script_enabled=False, viewport={"width": 1920, "height": 200})
        self.body = b""
        self.page.context.route("**/*", self.handle_request)

    def handle_request(self, route) -> None:
        if route.request.url == PAGE_URL:
            headers = {"Content-Security-Policy": IMAGES_ONLY_POLICY}
            route.fulfill(body=self.body, content_type=CONTENT_TYPE, headers=headers)
        else:
            route.abort()

    def render_page(self, body: bytes) -> tuple[list[str], list[str]]:
        """Return the captions of the figures in `body` that have an image, and the URL that each `img` requested."""
        self.body = body
        self.page.goto(PAGE_URL, timeout=120_000)
        return self.page.evaluate(LIST_CAPTIONS_SCRIPT), self.page.evaluate(LIST_IMAGE_URLS_SCRIPT)


def compare_page(tab: OfflineTab, path: Path, counts: Counter) -> None:
    body = path.read_bytes()
    start_time = time.process_time()
    images = parse_page(body, PAGE_URL, CONTENT_TYPE).images
    counts["milliseconds"] += round(1000 * (time.process_time() - start_time))

    soup = BeautifulSoup(body.decode(errors="replace"), "lxml", multi_valued_attributes=None)
    base = soup.find("base", href=True)
    base_url = normalize_url(base["href"], PAGE_URL) if base else PAGE_URL
    image_elements, icon_urls = find_image_elements(FlatDom(soup), base_url)
    selected_urls = {image.url for image in images}
    candidate_urls = {url for element in image_elements for url in element.urls}
    expected_captions, requested_urls = tab.render_page(body)

    extracted_captions = {"".join(image.caption.split()) for image in images}
    for caption in expected_captions:
        is_extracted = "".join(caption.split()) in extracted_captions
        counts["figures"] += 1
        counts["figures with the correct caption"] += is_extracted
        if not is_extracted:
            print(path.name, "missing caption:", " ".join(caption.split())[:80])
    counts["images"] += len(selected_urls)
    counts["placeholders extracted"] += sum(bool(PLACEHOLDER_URL.search(url)) for url in selected_urls)
    for url in set(map(normalize_url, requested_urls)) - {None}:
        if url in selected_urls:
            counts["same URL as Chromium"] += 1
        elif url in candidate_urls:
            counts["another URL of the same element"] += 1
        elif url in icon_urls or PLACEHOLDER_URL.search(url) or ".svg" in url:
            counts["skipped as an icon, tracking pixel, placeholder or SVG"] += 1
        else:
            counts["not found"] += 1
            print(path.name, "missing URL:", url[:150])


def main() -> None:
    file_pattern = sys.argv[1] if sys.argv[1:] else "*.html"
    counts = Counter()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS)
        tab = OfflineTab(browser)
        for path in sorted((get_data_directory() / "pages").glob(file_pattern)):
            compare_page(tab, path, counts)
        tab.page.goto("about:blank")
        tab.page.context.unroute_all(behavior="wait")
    for name, count in counts.items():
        print(f"{count:6,} {name}")
    print(describe_cpu())


if __name__ == "__main__":
    main()
