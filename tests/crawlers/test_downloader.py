"""Pins which failures delete a document, which are retried, and which leave it as it is."""

import pytest

from es_acg.crawlers.downloader import FetchStatus, classify_failure, is_robots_exclusion
from es_acg.errors import ItemError, SkipReason

DELETED = FetchStatus.GONE
KEPT_AND_RETRIED = FetchStatus.TRANSIENT_FAILURE
KEPT = FetchStatus.UNUSABLE

# Every other reason is `KEPT`. A `noindex` directive is not a failure, and has its own status.
STATUS_BY_REASON = {
    SkipReason.EXCLUDED: DELETED,
    SkipReason.IMAGE_TOO_SMALL: DELETED,
    SkipReason.ROBOTS_DISALLOWED: DELETED,
    SkipReason.CONNECTION_BROKEN: KEPT_AND_RETRIED,
    SkipReason.CONNECTION_FAILED: KEPT_AND_RETRIED,
    SkipReason.HOST_DOWN: KEPT_AND_RETRIED,
    SkipReason.RETRY_AFTER_TOO_LONG: KEPT_AND_RETRIED,
    SkipReason.ROBOTS_UNAVAILABLE: KEPT_AND_RETRIED,
    SkipReason.TIMEOUT: KEPT_AND_RETRIED,
    SkipReason.TLS_FAILED: KEPT_AND_RETRIED,
}
# Every other status code is `KEPT`.
STATUS_BY_CODE = {404: DELETED, 410: DELETED} | dict.fromkeys([408, 429, *range(500, 600)], KEPT_AND_RETRIED)
MISLEADING_DETAIL = "HTTP 404, timed out, disallowed by robots.txt"


def test_classify_failure_depends_on_reason_and_not_on_detail():
    statuses = {reason: classify_failure(ItemError(reason, MISLEADING_DETAIL)) for reason in SkipReason}
    assert statuses == dict.fromkeys(SkipReason, KEPT) | STATUS_BY_REASON


def test_classify_failure_of_http_error_depends_on_status_code():
    codes = range(100, 1000)
    statuses = {code: classify_failure(ItemError(SkipReason.HTTP_STATUS, MISLEADING_DETAIL, code)) for code in codes}
    assert statuses == dict.fromkeys(codes, KEPT) | STATUS_BY_CODE


@pytest.mark.parametrize("detail", ["", MISLEADING_DETAIL])
def test_is_robots_exclusion_holds_only_for_robots_rules_and_directives(detail):
    assert {reason for reason in SkipReason if is_robots_exclusion(ItemError(reason, detail))} == {
        SkipReason.NOAI,
        SkipReason.NOIMAGEAI,
        SkipReason.NOIMAGEINDEX,
        SkipReason.NOINDEX,
        SkipReason.REDIRECT_DISALLOWED,
        SkipReason.ROBOTS_DISALLOWED,
        SkipReason.ROBOTS_UNAVAILABLE,
    }
