"""Pins which failures are retried within a run, and which open the circuit breaker. No request is sent."""

from contextlib import suppress

import pytest
from urllib3 import HTTPHeaderDict

from es_acg.crawlers.politeness import MAX_CONSECUTIVE_FAILURES, PolitenessPolicy, should_retry_request
from es_acg.errors import ItemError, SkipReason
from es_acg.net.client import HttpResponse

pytestmark = pytest.mark.usefixtures("disable_retry_delays")

PAGE_URL = "http://site.test/page"
ROBOTS_URL = "http://site.test/robots.txt"


def build_response(status_code):
    return HttpResponse(PAGE_URL, status_code, HTTPHeaderDict(), b"")


class FakeClient:
    """Fails with the reason that `failures` has for a URL, and otherwise responds with an empty body."""

    def __init__(self, failures):
        self.failures = failures

    def fetch_url(self, url, *arguments, **options):
        if url in self.failures:
            raise ItemError(self.failures[url])
        return build_response(200)


def get_failure_reason(policy):
    with pytest.raises(ItemError) as error:
        policy.fetch_url(PAGE_URL, {}, 1000)
    return error.value.reason


def test_should_retry_request_holds_for_broken_connections_and_transient_statuses():
    retried_reasons = [reason for reason in SkipReason if should_retry_request(ItemError(reason))]
    retried_codes = [code for code in range(100, 600) if should_retry_request(build_response(code))]
    assert retried_reasons == [SkipReason.CONNECTION_BROKEN]
    assert retried_codes == [408, 429, *range(500, 600)]


def test_circuit_breaker_opens_only_after_timeouts_or_failed_connections():
    opening_reasons = set()
    for reason in set(SkipReason) - {SkipReason.HOST_DOWN}:
        policy = PolitenessPolicy(FakeClient({PAGE_URL: reason}), 0)
        assert {get_failure_reason(policy) for _ in range(MAX_CONSECUTIVE_FAILURES)} == {reason}
        if get_failure_reason(policy) == SkipReason.HOST_DOWN:
            opening_reasons.add(reason)
    assert opening_reasons == {SkipReason.TIMEOUT, SkipReason.CONNECTION_FAILED}


def test_circuit_breaker_is_reset_by_any_response():
    policy = PolitenessPolicy(FakeClient({PAGE_URL: SkipReason.TIMEOUT}), 0)
    for _ in range(2):
        for _ in range(MAX_CONSECUTIVE_FAILURES - 1):
            with suppress(ItemError):
                policy.fetch_url(PAGE_URL, {}, 1000)
        assert policy.fetch_url(f"{PAGE_URL}/other", {}, 1000).is_success


def test_robots_failure_keeps_its_reason_only_if_origin_is_unreachable():
    unreachable_reasons = [SkipReason.PRIVATE_ADDRESS, SkipReason.CONNECTION_FAILED, SkipReason.TLS_FAILED]
    for reason in SkipReason:
        expected = reason if reason in unreachable_reasons else SkipReason.ROBOTS_UNAVAILABLE
        assert get_failure_reason(PolitenessPolicy(FakeClient({ROBOTS_URL: reason}), 0)) == expected
