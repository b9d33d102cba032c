"""Usage: scrapy_peer URL OUTPUT_DIRECTORY.

The baseline: Scrapy's ImagesPipeline, without a delay or logging. It also writes each image's caption.
"""

import sys

import scrapy
from scrapy.crawler import CrawlerProcess


class GallerySpider(scrapy.Spider):
    name = "gallery"

    def parse(self, response):
        for figure in response.css("figure"):
            url = response.urljoin(figure.css("img::attr(src)").get())
            yield {"image_urls": [url], "caption": figure.css("figcaption::text").get()}
        yield from response.follow_all(css="a")


def main(start_url: str, output_directory: str) -> None:
    process = CrawlerProcess(
        {
            "ITEM_PIPELINES": {"scrapy.pipelines.images.ImagesPipeline": 1},
            "IMAGES_STORE": output_directory,
            "FEEDS": {f"{output_directory}/items.jsonl": {"format": "jsonlines"}},
            "ROBOTSTXT_OBEY": True,
            "DOWNLOAD_DELAY": 0,
            "CONCURRENT_REQUESTS_PER_DOMAIN": 16,
            "TELNETCONSOLE_ENABLED": False,
            "LOG_LEVEL": "ERROR",
        }
    )
    process.crawl(GallerySpider, start_urls=[start_url])
    process.start()


if __name__ == "__main__":
    main(*sys.argv[1:])
