"""The scope of a crawl: which page URLs it follows, and which URLs it excludes."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from urllib.parse import unquote

from es_acg.net.urls import get_authority, get_origin

_LITERAL_ORIGIN = re.compile(r"https?://[^*?/]+(?=/|$)")


def get_site(url: str) -> str:
    """Return the host and port of the normalized `url`. The scheme and a `www.` prefix do not distinguish sites."""
    return get_authority(url).removeprefix("www.")


class CrawlScope:
    """The pages under the directory of a start URL, adjusted by glob patterns.

    Args:
        start_urls: Normalized URLs, which are always in scope.
        include_patterns: Globs that add pages. Only one that names a host adds pages of another site.
        exclude_patterns: Globs that remove pages and images.
    """

    def __init__(
        self, start_urls: Sequence[str], include_patterns: Sequence[str] = (), exclude_patterns: Sequence[str] = ()
    ) -> None:
        self.start_urls = start_urls
        self._include_patterns = include_patterns
        self._exclude_patterns = exclude_patterns
        # For each site, the directory of each of its start URLs.
        self._path_prefixes: dict[str, dict[str, str]] = {}
        for start_url in start_urls:
            path = _get_request_target(start_url).partition("?")[0]
            self._path_prefixes.setdefault(get_site(start_url), {})[start_url] = path[: path.rindex("/") + 1]

    @property
    def included_origins(self) -> list[str]:
        """The origins that the include patterns give without a wildcard. Their hosts may be private."""
        return [match[0] for match in map(_LITERAL_ORIGIN.match, self._include_patterns) if match]

    def apply_start_redirect(self, start_url: str, redirect_url: str) -> None:
        """Narrow the scope if `redirect_url` shows that `start_url` is a directory, as in `/photos` to `/photos/`."""
        directory = _get_request_target(start_url) + "/"
        if _get_request_target(redirect_url) == directory:
            self._path_prefixes[get_site(start_url)][start_url] = directory

    def contains_page(self, url: str) -> bool:
        """Return whether the page at `url` is in scope."""
        prefixes = self._path_prefixes.get(get_site(url), {})
        if url in prefixes:
            return True
        if self.is_excluded(url):
            return False
        if _get_request_target(url).startswith(tuple(prefixes.values())):
            return True
        return any(
            _matches_pattern(url, pattern) and (prefixes or _matches_host(url, pattern))
            for pattern in self._include_patterns
        )

    def is_excluded(self, url: str) -> bool:
        """Return whether `url` matches an exclude pattern."""
        return any(_matches_pattern(url, pattern) for pattern in self._exclude_patterns)


def _get_request_target(url: str) -> str:
    return url[len(get_origin(url)) :]


def _matches_pattern(url: str, pattern: str) -> bool:
    variants = url, url.partition("://")[2], _get_request_target(url)
    return any(fnmatchcase(variant, pattern) or fnmatchcase(unquote(variant), pattern) for variant in variants)


def _matches_host(url: str, pattern: str) -> bool:
    """Return whether `pattern` names the host of `url`. `*.example.org/*` names hosts, and `*/blog/*` does not."""
    host_pattern = pattern.rpartition("://")[2].partition("/")[0]
    return ("." in host_pattern or "://" in pattern) and fnmatchcase(get_authority(url), host_pattern)
