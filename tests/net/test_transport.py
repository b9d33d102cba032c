import ssl

import pytest

from es_acg.errors import ItemError, SkipReason
from es_acg.net.client import HttpClient, download_url
from es_acg.net.transport import is_public_address
from tests.support.websites import Website, build_redirect, create_certificate


def raises_item_error(reason):
    return pytest.raises(ItemError, check=lambda error: error.reason == reason)


def test_is_public_address_accepts_only_routable_addresses():
    private_addresses = """10.0.0.1 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1 192.0.0.100
        255.255.255.255 ::1 :: fe80::1 fc00::1 fec0::1 ff02::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 2002:a00:1::"""
    assert [address for address in private_addresses.split() if is_public_address(address)] == []
    assert all(map(is_public_address, ["93.184.216.34", "2606:2800:220:1::1", "64:ff9b::5db8:d822"]))


@pytest.mark.parametrize("host", ["127.0.0.2", "2130706434", "0x7f.2", "[::ffff:127.0.0.2]"])
def test_redirect_to_untrusted_private_address_is_rejected(website, external_site, host):
    website.routes["/a"] = build_redirect(f"http://{host}:{external_site.server_port}/secret")
    with raises_item_error(SkipReason.PRIVATE_ADDRESS):
        download_url(f"{website.url}/a")
    assert external_site.requests == []


def test_pooled_connection_to_trusted_host_is_not_shared_with_other_clients(website, external_site):
    external_site.routes["/a"] = b"one"
    assert download_url(f"{external_site.url}/a") == b"one"
    with raises_item_error(SkipReason.PRIVATE_ADDRESS):
        HttpClient([website.url]).fetch_url(f"{external_site.url}/a")


def test_origin_filter_rejects_other_ports_of_trusted_host(website):
    client = HttpClient([website.url], origin_filter=lambda origin: origin == website.url)
    with Website() as other_port_site:
        website.routes["/a"] = build_redirect(f"{other_port_site.url}/b")
        with raises_item_error(SkipReason.PRIVATE_ADDRESS):
            download_url(f"{website.url}/a", client)
    assert (website.paths, other_port_site.paths) == (["/a"], [])


def test_certificate_is_verified_against_ca_bundle_and_host(tmp_path, monkeypatch):
    certificate_path, key_path = create_certificate(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate_path, key_path)
    with (
        Website(tls=context) as untrusted_site,
        Website(tls=context) as trusted_site,
        Website("127.0.0.2", context) as wrong_host_site,
    ):
        trusted_site.routes["/a"] = b"ok"
        with raises_item_error(SkipReason.TLS_FAILED):
            download_url(f"{untrusted_site.url}/a")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate_path))
        assert download_url(f"{trusted_site.url}/a") == b"ok"
        with raises_item_error(SkipReason.TLS_FAILED):
            download_url(f"{wrong_host_site.url}/a")


def test_proxy_is_used_only_for_trusted_or_public_hosts(website, external_site, monkeypatch):
    monkeypatch.setenv("http_proxy", website.url)
    monkeypatch.setenv("no_proxy", "none.invalid")
    website.routes[f"{external_site.url}/a"] = b"through the proxy"
    with raises_item_error(SkipReason.PRIVATE_ADDRESS):
        HttpClient([]).fetch_url(f"{external_site.url}/a")
    assert download_url(f"{external_site.url}/a") == b"through the proxy"
    assert (len(website.requests), external_site.requests) == (1, [])
