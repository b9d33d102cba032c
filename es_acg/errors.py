"""Exception types. Each message is one line that names the parameter, its value and the remedy."""

from enum import StrEnum


class Label(StrEnum):
    """A key of a `Report` counter. Programs read the values from `--json` output, so a value never changes."""

    __repr__ = str.__repr__  # A printed counter shows plain strings.


class SkipReason(Label):
    """Why a job skipped one image, row or page."""

    # Source rows and files
    ACG_DAMAGED = "acg is damaged"
    ACG_NOT_OBJECT = "acg is not an object"
    DUPLICATE_COLUMN = "repeated column"
    DUPLICATE_ID = "repeated id"
    EMPTY_ROW = "no image and no text"
    FILE_NOT_FOUND = "file not found"
    FILE_TOO_LARGE = "file too large"
    ID_TOO_LONG = "id too long"
    INVALID_ID = "id is not text or a number"
    INVALID_IMAGE_LOCATION = "image is not one path or URL"
    INVALID_JSON = "not valid JSON"
    INVALID_TAGS = "tags are not a list of text"
    INVALID_XMP = "not valid XMP"
    NOT_A_FILE = "not a file"
    ROW_NOT_OBJECT = "row is not an object"
    ROW_TOO_DEEP = "row nested too deeply"
    ROW_TOO_LARGE = "row too large"
    TOO_MANY_CELLS = "more cells than columns"
    UNREADABLE_DIRECTORY = "unreadable folder"
    UNREADABLE_FILE = "unreadable file"
    UNSERIALIZABLE_VALUE = "value cannot be stored"

    # Images and vectors
    DAMAGED_IMAGE = "damaged picture"
    DIMENSION_MISMATCH = "vector of another width"
    EMPTY_FILE = "empty file"
    INVALID_VECTOR = "unusable vector"
    NO_IMAGE = "no picture"
    NO_VECTOR = "no vector"
    NOT_AN_IMAGE = "not a picture"
    OUTSIDE_IMAGE_BASE = "outside --image-base"
    RELATIVE_URL = "relative address"
    TOO_MANY_DIMENSIONS = "vector too wide"
    TOO_MANY_PIXELS = "too many pixels"

    # Index writes
    DOCUMENT_NOT_FOUND = "no such document"
    FOREIGN_ACG_FIELD = "has a field of its own named acg"
    FOREIGN_PREDICTED_TAGS = "predicted_tags from elsewhere"
    REJECTED_BY_INDEX = "rejected by the index"
    VERSION_CONFLICT = "edited meanwhile"

    # HTTP
    CONNECTION_BROKEN = "connection broken"
    CONNECTION_FAILED = "connection failed"
    HTTP_STATUS = "HTTP"
    INVALID_COMPRESSION = "bad compression"
    INVALID_URL = "bad address"
    PRIVATE_ADDRESS = "private address"
    RESPONSE_TOO_LARGE = "too large"
    TIMEOUT = "timed out"
    TLS_FAILED = "TLS failed"
    TOO_MANY_REDIRECTS = "too many redirects"

    # Crawling
    CANCELLED = "stopped"
    CRAWLER_TRAP = "endless pages"
    EXCLUDED = "excluded"
    HOST_DOWN = "host is down"
    ICON_OR_LOGO = "icon or logo"
    IMAGE_TOO_SMALL = "too small"
    INVALID_SITEMAP = "bad sitemap"
    MAX_DEPTH_EXCEEDED = "too deep"
    NOAI = "noai"
    NOIMAGEAI = "noimageai"
    NOIMAGEINDEX = "noimageindex"
    NOINDEX = "noindex"
    NOT_HTML = "not a page"
    PARSER_FAILED = "unreadable"
    REDIRECT_DISALLOWED = "redirect disallowed by robots.txt"
    REDIRECT_OUT_OF_SCOPE = "redirect out of scope"
    REJECTED_BY_WIKI = "refused by the wiki"
    RETRY_AFTER_TOO_LONG = "asked to come back later"
    ROBOTS_DISALLOWED = "disallowed by robots.txt"
    ROBOTS_UNAVAILABLE = "robots.txt unavailable"
    SITE_WIDE_IMAGE = "repeated on every page"
    TOO_MANY_SITEMAPS = "too many sitemaps"


_TRANSIENT_REASONS = {
    SkipReason.CONNECTION_BROKEN,
    SkipReason.CONNECTION_FAILED,
    SkipReason.HOST_DOWN,
    SkipReason.RETRY_AFTER_TOO_LONG,
    SkipReason.ROBOTS_UNAVAILABLE,
    SkipReason.TIMEOUT,
    SkipReason.TLS_FAILED,
}


def is_transient_status(status_code: int) -> bool:
    """Return whether a request that a web server answered with `status_code` may succeed later."""
    return status_code // 100 == 5 or status_code in (408, 429)


class EsAcgError(Exception):
    """The base class of every expected failure."""


class InvalidInputError(EsAcgError, ValueError):
    """A file or an argument is invalid."""


class InvalidRequestError(InvalidInputError):
    """A search request is invalid. The service responds with status 400."""


class ItemError(EsAcgError):
    """One image, row or page is unusable. The job counts it under `label` and continues.

    Args:
        reason: The cause. Code branches on this and on `status_code`, never on the message.
        detail: Text that the message adds to the reason.
        status_code: The response's status, if `reason` is `SkipReason.HTTP_STATUS`.
    """

    def __init__(self, reason: SkipReason, detail: str = "", status_code: int | None = None) -> None:
        super().__init__(reason, detail, status_code)
        self.reason = reason
        self.detail = detail
        self.status_code = status_code

    @property
    def label(self) -> str:
        """The key in `Report.skipped`, such as `too small` or `HTTP 404`."""
        return self.reason if self.status_code is None else f"{self.reason} {self.status_code}"

    @property
    def is_transient(self) -> bool:
        """Whether a later attempt may succeed."""
        return self.reason in _TRANSIENT_REASONS or is_transient_status(self.status_code or 0)

    def __str__(self) -> str:
        return f"{self.label}: {self.detail}" if self.detail else str(self.label)


class IndexNotFoundError(EsAcgError):
    """The index does not exist, or has no es-acg metadata."""


class IndexUnavailableError(EsAcgError):
    """The engine or the index file cannot be read or written now. A retry may succeed."""


class AccessDeniedError(EsAcgError):
    """The engine rejected the credentials."""


class IndexMismatchError(EsAcgError):
    """The model, languages or format of the index differ from those that the call requires."""


class ModelUnavailableError(EsAcgError):
    """The model cannot be downloaded or run."""


class RerankSkippedError(Exception):
    """The hits stay in text order. The message becomes `acg.reason` in the response.

    Args:
        reason: Why the hits were not re-ranked.
        coverage: The fraction of the hits that have vectors, if known.
    """

    def __init__(self, reason: str, coverage: float | None = None) -> None:
        super().__init__(reason)
        self.coverage = coverage


def format_exception(error: BaseException) -> str:
    """Return the type and message of `error` on one line, for the message of an error that wraps it."""
    message = " ".join(str(error).split())[:300]
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
