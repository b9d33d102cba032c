"""The least privileges of each role, as docs/attach.md lists them, and that no error message shows a secret."""

import re
import shutil
import ssl
import traceback
from base64 import b64encode
from pathlib import Path

import pytest
import requests

import es_acg
from es_acg.errors import AccessDeniedError, EsAcgError, IndexUnavailableError
from es_acg.storage.factory import open_storage
from es_acg.storage.metadata import IndexMetadata
from tests.support.engines import parametrize_engines
from tests.support.products import VECTOR_OPTIONS, ProductIndex, generate_products, get_report_counts
from tests.support.proxies import Proxy
from tests.support.samples import add_rows, generate_dataset, search_vector_ids
from tests.support.service import run_service
from tests.support.websites import create_certificate

pytestmark = [
    parametrize_engines("es9"),
    # Elasticsearch still lets the `index` privilege change mappings, with a deprecation warning.
    pytest.mark.filterwarnings("error::elasticsearch.ElasticsearchWarning"),
]

PRIVILEGES_SECTION = (Path(__file__).parents[3] / "docs/attach.md").read_text().partition("## Least privileges")[2]
ROLE_PRIVILEGES = {
    role: re.findall("`(.+?)`", cell)
    for role, cell in re.findall(r"^\| (\w+) \| (`.*?) \|", PRIVILEGES_SECTION, re.MULTILINE)
}


@pytest.fixture
def activate_api_key(engine, monkeypatch):
    """A function that creates an API key with privileges on one index only, and puts it in the environment."""
    key_ids = []

    def create_key(index_name, privileges, **restrictions):
        role = {"indices": [{"names": [index_name], "privileges": privileges, **restrictions}]}
        key = engine.send_request("POST", "_security/api_key", {"name": index_name, "role_descriptors": {"only": role}})
        key_ids.append(key["id"])
        monkeypatch.setenv("ES_ACG_API_KEY", key["encoded"])
        return key

    yield create_key
    engine.send_request("DELETE", "_security/api_key", {"ids": key_ids})


def create_attached_products(engine, count, **settings):
    products = ProductIndex(engine, generate_products(count), **settings)
    products.attach(**VECTOR_OPTIONS)
    return products


def get_attach_privileges_without(excluded_privilege):
    return [privilege for privilege in ROLE_PRIVILEGES["attach"] if privilege != excluded_privilege]


def run_as_indexer(engine, assume_role):
    index_name = engine.create_index_name()
    assume_role(index_name)
    with es_acg.open_index(f"{engine.url}/{index_name}") as index:
        assert add_rows(index, *generate_dataset(12)).done["added"] == 12
        assert add_rows(index, *generate_dataset(12, seed=1)).done["updated"] == 12
        assert es_acg.delete(index, ["p1"]).done["deleted"] == 1
        assert index.storage.get_vector_search_blocker() is None


def run_as_upgrade(engine, assume_role):
    index_name = engine.create_index_name()
    with es_acg.open_index(f"{engine.url}/{index_name}") as index:
        index.storage.create_index(IndexMetadata(format_version=1))
        add_rows(index, *generate_dataset(12))
    assume_role(index_name)
    with es_acg.open_index(f"{engine.url}/{index_name}") as index:
        assert es_acg.upgrade(index).done["upgraded"] == 12


def run_as_attach(engine, assume_role):
    products = ProductIndex(engine, generate_products(12), refresh_interval=-1)
    assume_role(products.name)
    assert get_report_counts(products.attach(**VECTOR_OPTIONS)) == {"attached": 12}
    assert get_report_counts(products.attach(undo=True)) == {"restored": 12}


def run_as_annotate(engine, assume_role):
    products = create_attached_products(engine, 60, refresh_interval=-1)
    assume_role(products.name)
    with es_acg.open_index(products.url) as index:
        assert es_acg.annotate(index, top=1).done["annotated"] == 12
        assert es_acg.annotate(index, undo=True).done["cleared"] == 12


def run_as_reader(engine, assume_role):
    products = create_attached_products(engine, 12)
    assume_role(products.name)
    with es_acg.open_index(products.url) as index:
        assert es_acg.Reranker(index).search("dog").hits
        assert len(list(es_acg.export(index))) == 12
        assert es_acg.get_status(index).with_vectors == 12


ROLE_JOBS = {
    "indexer": run_as_indexer,
    "attach": run_as_attach,
    "annotate": run_as_annotate,
    "upgrade": run_as_upgrade,
    "reader": run_as_reader,
}


@pytest.mark.parametrize("role", ROLE_JOBS)
def test_job_with_the_documented_privileges_succeeds(engine, activate_api_key, role):
    ROLE_JOBS[role](engine, lambda index_name: activate_api_key(index_name, ROLE_PRIVILEGES[role]))


@pytest.mark.parametrize("missing_privilege", ["view_index_metadata", "read", "index", "maintenance"])
def test_attach_without_one_privilege_raises_access_denied(engine, activate_api_key, missing_privilege):
    privileges = get_attach_privileges_without(missing_privilege)
    with pytest.raises(AccessDeniedError, match="lack a privilege"):
        run_as_attach(engine, lambda index_name: activate_api_key(index_name, privileges))


def test_service_and_caller_with_the_documented_privileges_rescore(engine, activate_api_key):
    products = create_attached_products(engine, 120)
    headers = {"Authorization": f"ApiKey {activate_api_key(products.name, ROLE_PRIVILEGES['caller'])['encoded']}"}
    activate_api_key(products.name, ROLE_PRIVILEGES["service"])
    body = {"query": {"match": {"product.name": "dog"}}, "rescore": {"acg": {}}}
    with run_service(products.url) as service:
        response = requests.post(f"{service.url}/{products.name}/_search", json=body, headers=headers, timeout=30)
    assert response.json()["acg"]["status"] == "rescored"


def test_attach_without_maintenance_privilege_waits_for_the_automatic_refresh(engine, activate_api_key, monkeypatch):
    products = ProductIndex(engine, generate_products(12), refresh_interval="100ms")
    key = activate_api_key(products.name, get_attach_privileges_without("maintenance"))
    monkeypatch.setenv("ES_ACG_API_KEY", f"{key['id']}:{key['api_key']}")
    assert get_report_counts(products.attach(**VECTOR_OPTIONS)) == {"attached": 12}
    assert products.get_mappings()["_meta"]["acg"]["fitted"]["background"]


def test_search_vectors_under_document_level_security_returns_the_nearest_readable_documents(engine, activate_api_key):
    index_name = engine.create_index_name()
    rows, vectors = generate_dataset(1500)
    with es_acg.open_index(f"{engine.url}/{index_name}") as index:
        add_rows(index, rows, vectors)
        condition = {"range": {"price": {"lt": 15}}}
        expected_ids = search_vector_ids(index, vectors[20], 15, query=condition)
    activate_api_key(index_name, ROLE_PRIVILEGES["reader"], query=condition)
    with es_acg.open_index(f"{engine.url}/{index_name}") as index:
        assert search_vector_ids(index, vectors[20], 100) == expected_ids
    assert len(expected_ids) == 15


def test_undo_under_field_level_security_erases_no_hidden_field(engine, activate_api_key):
    products = create_attached_products(engine, 5)
    activate_api_key(products.name, ["all"], field_security={"grant": ["*"], "except": ["stock"]})
    with pytest.raises(AccessDeniedError, match="field- or document-level security"):
        products.attach(undo=True)
    assert products.get_owner_sources() == generate_products(5)


def test_password_with_special_characters_authenticates(engine, monkeypatch):
    products = ProductIndex(engine, generate_products(3))
    name, password = products.name, "pä:ss/wörd 熊@"
    role = {"indices": [{"names": [name], "privileges": ROLE_PRIVILEGES["attach"]}]}
    engine.send_request("PUT", f"_security/role/{name}", role)
    engine.send_request("PUT", f"_security/user/{name}", {"password": password, "roles": [name]})
    monkeypatch.setenv("ES_ACG_USERNAME", name)
    monkeypatch.setenv("ES_ACG_PASSWORD", password)
    try:
        assert get_report_counts(products.attach(**VECTOR_OPTIONS)) == {"attached": 3}
    finally:
        engine.send_request("DELETE", f"_security/user/{name}")
        engine.send_request("DELETE", f"_security/role/{name}")


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_private_certificate_is_trusted_only_with_ca_certs(engine, monkeypatch, tmp_path):
    certificate_path, key_path = create_certificate(tmp_path)
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.load_cert_chain(certificate_path, key_path)
    with Proxy(engine, tls_context) as proxy:
        target = f"{proxy.url}/{engine.create_index_name()}"
        with pytest.raises(IndexUnavailableError, match=r"TLS with .* ES_ACG_CA_CERTS"):
            open_storage(target).get_metadata()
        assert not proxy.requests
        monkeypatch.setenv("ES_ACG_CA_CERTS", str(certificate_path))
        assert add_rows(es_acg.open_index(target), *generate_dataset(3)).done["added"] == 3


@pytest.mark.usefixtures("disable_retry_delays")
def test_errors_and_logs_contain_no_secret(engine, monkeypatch, caplog):
    secret = "hunter2hunter2"

    def assert_fails_without_secret(target, message, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(f"ES_ACG_{name}", value)
            with pytest.raises(EsAcgError, match=message) as error:
                open_storage(target).get_metadata()
        output = "".join(traceback.format_exception(error.value)) + caplog.text
        assert secret not in output
        assert b64encode(f"{engine.auth[0]}:{secret}".encode()).decode() not in output

    with Proxy(engine) as proxy:
        url = f"{proxy.url}/photos"
        assert_fails_without_secret(url, "rejected the credentials", PASSWORD=secret)
        assert_fails_without_secret(url, "rejected the credentials", API_KEY=secret)
        assert_fails_without_secret(url, "line break", API_KEY=f"{secret}\n{secret}")
        for password in secret, f"12/{secret}", f"[{secret}", f"a#{secret}":
            assert_fails_without_secret(url.replace("//", f"//me:{password}@"), "contains credentials")
        tls_url = url.replace("http", "https")
        assert_fails_without_secret(tls_url, "ES_ACG_CA_CERTS", PASSWORD=secret, CA_CERTS="no-such-file.pem")
        for status_code in 200, 400, 502:
            proxy.fault = lambda request, code=status_code: (code, f"<html>You sent {request.headers}</html>")
            assert_fails_without_secret(url, "engine", PASSWORD=secret)
        proxy.fault = lambda request: (500, f"You sent {request.headers}".encode())
        assert_fails_without_secret(url, "engine", API_KEY=secret)
