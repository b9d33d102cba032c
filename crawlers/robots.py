"""The robots exclusion protocol: robots.txt (RFC 9309), and the directives in `meta` elements and `X-Robots-Tag`."""

import re
from collections.abc import Iterable

lazy from protego import Protego  # A worker process parses directives, but never a robots.txt.

from es_acg.errors import SkipReason
from es_acg.net import ROBOT_NAME

# The smallest parsing limit that RFC 9309 allows. The rest of a file is ignored.
MAX_ROBOTS_BYTES = 512_000

# The directives that keep images out of an index, in order of precedence.
NOINDEX_DIRECTIVES = {
    "noindex": SkipReason.NOINDEX,
    "none": SkipReason.NOINDEX,
    "noimageindex": SkipReason.NOIMAGEINDEX,
    "noai": SkipReason.NOAI,
    "noimageai": SkipReason.NOIMAGEAI,
}

_USER_AGENT_PREFIX = re.compile(r"\s*(?!max-|unavailable_after)([a-z][\w.-]*|\*)\s*:")


class RobotsRules:
    """The rules in the `body` of a robots.txt file that apply to `user_agent`.

    Attributes:
        crawl_delay: The `Crawl-delay` in seconds, or 0.
        sitemap_urls: The values of the `Sitemap` lines, which are not normalized.
    """

    def __init__(self, body: bytes = b"", user_agent: str = ROBOT_NAME) -> None:
        if len(body) >= MAX_ROBOTS_BYTES:
            # Drop the partial last line, because a truncated `Allow` path would allow more URLs.
            body = body[: body.rfind(b"\n", 0, MAX_ROBOTS_BYTES) + 1]
        self._parser = Protego.parse(body.lstrip(b"\xef\xbb\xbf").decode(errors="replace"))
        self._user_agent = user_agent
        self.crawl_delay = self._parser.crawl_delay(user_agent) or 0.0
        self.sitemap_urls = list(self._parser.sitemaps)

    def is_allowed(self, url: str) -> bool:
        """Return whether the crawler may request `url`."""
        return self._parser.can_fetch(url, self._user_agent)


def parse_directives(values: Iterable[str]) -> frozenset[str]:
    """Return the directives for this crawler in `values`, which come from `meta` elements or `X-Robots-Tag` headers.

    After a prefix such as `otherbot:`, the rest of a value applies only to that user agent.
    """
    directives: set[str] = set()
    for value in values:
        is_applicable = True
        for part in value.lower().split(","):
            if prefix := _USER_AGENT_PREFIX.match(part):
                is_applicable = prefix[1] in (ROBOT_NAME, "*", "robots")
                part = part[prefix.end() :]
            if is_applicable and ":" not in part:
                directives.update(part.replace(";", " ").split())
    return frozenset(directives)


def get_noindex_reason(directives: frozenset[str]) -> SkipReason | None:
    """Return the skip reason for the first of `directives` that keeps images out of an index, if any does."""
    return next((reason for directive, reason in NOINDEX_DIRECTIVES.items() if directive in directives), None)


def can_follow_links(directives: frozenset[str]) -> bool:
    """Return whether `directives` allow the crawler to follow a page's links."""
    return directives.isdisjoint(("nofollow", "none"))
