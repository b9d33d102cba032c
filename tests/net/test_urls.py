import pytest

from es_acg.net.urls import get_host, normalize_url


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        (" ../a b.jpg#top\n", "http://example.org/a%20b.jpg"),
        ("HTTP://Example.ORG:80", "http://example.org/"),
        ("//ann:secret@bücher.example/%7e/é?q=é", "http://xn--bcher-kva.example/~/%C3%A9?q=%C3%A9"),
        ("\\x\\y.png", "http://example.org/x/y.png"),
        ("100%_a%20b.jpg", "http://example.org/dir/100%25_a%20b.jpg"),
        ("%2e%2E/up", "http://example.org/up"),
        ("javascript:void(0)", None),
        ("http://[broken/", None),
        ("http://example.org:99999/", None),
    ],
)
def test_normalize_url_returns_canonical_form(reference, expected):
    assert normalize_url(reference, "http://example.org/dir/page") == expected


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://example.org:8443/a", "example.org"),
        ("https://example.org", "example.org"),
        ("http://[2001:db8::1]:8080/", "2001:db8::1"),
        ("S3://ann:secret@Example.ORG?query", "example.org"),
        ("//example.org/a", ""),
        ("photos/a.jpg", ""),
        ("data:image/png;base64,AAAA", ""),
        ("http://[broken/", ""),
        (["https://example.org/"], ""),
        (None, ""),
    ],
)
def test_get_host_accepts_normalized_urls_and_arbitrary_values(url, expected):
    assert get_host(url) == expected
