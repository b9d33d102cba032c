"""The time until Chromium has painted a page of results with its thumbnails: python -m benchmarks.page

The index is `flickr`, embedded, and no query is cached. The baseline is a static file with 48 of the thumbnails and
nothing else, which is the lower bound for this browser.
"""

import argparse
import shutil
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

import requests
from playwright.sync_api import Page, sync_playwright

import es_acg
from benchmarks import describe_cpu, get_data_directory, read_flickr_queries
from es_acg.encoders.registry import DEFAULT_MODEL
from tests.support.service import run_service

# `waitForPaint` resolves to the time at which the results, or the static file's final <hr>, have been painted.
# A task that is queued from an animation frame runs after that frame has been painted.
INIT_SCRIPT = """
window.waitForPaint = () => new Promise((resolve) => {
    const observer = new MutationObserver(() => {
        if (!document.querySelector("#content:not([aria-busy]) #after img, hr")) return;
        observer.disconnect();
        const framePainted = new Promise((resolveFrame) => requestAnimationFrame(() => setTimeout(resolveFrame)));
        const imagesDecoded = [...document.images].map((image) => image.decode());
        Promise.all([framePainted, ...imagesDecoded]).then(() => resolve(performance.now()));
    });
    observer.observe(document, { childList: true, subtree: true });
});
window.firstPaintTime = waitForPaint();
"""
SUBMIT_SCRIPT = """async (query) => {
    const form = document.querySelector("#search");
    const startTime = performance.now();
    form.elements.q.value = query;
    form.requestSubmit();
    return (await waitForPaint()) - startTime;
}"""
# The idle time before each measurement.
PAUSE_MS = 100


def measure_navigation_ms(page: Page, url: str) -> float:
    page.wait_for_timeout(PAUSE_MS)
    page.goto(url, wait_until="commit")
    return float(page.evaluate("firstPaintTime"))


def measure_submission_ms(page: Page, query: str) -> float:
    page.wait_for_timeout(PAUSE_MS)
    return float(page.evaluate(SUBMIT_SCRIPT, query))


def create_flickr_index(path: Path) -> Path:
    documents = es_acg.read_documents(
        get_data_directory() / "flickr/images.jsonl", get_data_directory() / "flickr/vectors.npy"
    )
    with es_acg.open_index(path) as index:
        index.add(documents, model=DEFAULT_MODEL)
    return path


def write_static_page(path: Path, service_url: str) -> str:
    """Write the baseline to `path`, with thumbnails from the service at `service_url`, and return its URL."""
    thumbnails = requests.get(f"{service_url}/_acg/page/results?q=water").json()["thumbnails"]
    image_tags = [f'<img src="data:image/jpeg;base64,{thumbnail}">' for thumbnail in thumbnails.values()]
    path.write_text(f"<!doctype html>{''.join(image_tags[:48])}<hr>")
    return path.as_uri()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, default=20, metavar="N", help="use only the first N queries, at least 3")
    arguments = parser.parse_args()
    queries = list(read_flickr_queries().values())[: arguments.queries]
    with (
        TemporaryDirectory() as directory,
        run_service(create_flickr_index(Path(directory, "flickr.db"))) as service,
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.add_init_script(INIT_SCRIPT)
        static_url = write_static_page(Path(directory, "static.html"), service.url)
        static_latencies = [measure_navigation_ms(page, f"{static_url}?{attempt}") for attempt in range(5)]
        latencies_by_name = {
            "static file": static_latencies[2:],  # The first two navigations warm up the browser.
            "first visit": [measure_navigation_ms(page, f"{service.url}/?q={queries[0]}")],
            "link": [measure_navigation_ms(page, f"{service.url}/?q={query}") for query in queries[1::2]],
            "search box": [measure_submission_ms(page, query) for query in queries[2::2]],
        }
        print(f"{describe_cpu()}; Chromium {browser.version}")
        static_median = statistics.median(latencies_by_name["static file"])
        for name, latencies in latencies_by_name.items():
            median = statistics.median(latencies)
            ratio = median / static_median
            print(f"{name:12} median {median:4.0f} ms ({ratio:.1f}x static), slowest {max(latencies):4.0f} ms")


if __name__ == "__main__":
    main()
