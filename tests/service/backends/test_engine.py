"""The service's HTTP client, against a server on loopback."""

import asyncio
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from multidict import CIMultiDict

from es_acg.service.backends.engine import EngineHttpClient
from es_acg.service.protocol import HttpError
from tests.support.waiting import wait_until
from tests.support.websites import Response, Website, build_redirect, create_certificate

STRAY_RESPONSE = b"HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\n\r\n"


@pytest.fixture
def run_on_loop():
    """A function that runs a coroutine on an event loop in another thread, as a search thread does."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, loop).result(10)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def create_client(run_on_loop):
    clients = []

    async def add_client(url, tls_context=None, **options):
        clients.append(EngineHttpClient(url, tls_context, **options))
        return clients[-1]

    yield lambda *arguments, **options: run_on_loop(add_client(*arguments, **options))
    for client in clients:
        run_on_loop(client.close())


def start_server(**options):
    """Start a server that responds to a GET or a POST with its path and the client's port."""
    server = Website(**options)
    get_handler = server.RequestHandlerClass
    server.RequestHandlerClass = type("PostHandler", (get_handler,), {"do_POST": get_handler.do_GET})
    server.default_route = lambda handler: f"{handler.path} {handler.client_address[1]}"
    return server


@pytest.fixture
def server():
    with start_server() as running_server:
        yield running_server


@pytest.fixture
def client(server, create_client):
    return create_client(f"{server.url}/prefix")


def send_post(client, path="/", headers=None):
    """Use POST, as a search does. aiohttp would retry a GET by itself."""
    return client.send_request("POST", path, headers or {})


def get_client_port(client):
    return send_post(client).body.split()[1]


def record_connections(server, path):
    """Return a list that receives the server's socket for each request to `path`."""
    connections = []

    def handle_request(handler):
        connections.append(handler.connection)
        return "recorded"

    server.routes[path] = handle_request
    return connections


def test_send_request_from_many_threads_returns_each_caller_its_response(server, client):
    def respond_after_delay(handler):
        time.sleep(0.01 * (int(handler.path.rpartition("/")[2]) % 3))
        return handler.path

    server.default_route = respond_after_delay
    with ThreadPoolExecutor(8) as executor:
        bodies = list(executor.map(lambda index: send_post(client, f"/{index}").body.decode(), range(60)))
    assert bodies == [f"/prefix/{index}" for index in range(60)]


def test_send_request_after_abandoned_request_does_not_receive_its_response(server, client, run_on_loop):
    is_abandoned = threading.Event()
    server.routes["/prefix/slow"] = lambda _: is_abandoned.wait(5) and "secret"
    with pytest.raises(TimeoutError):
        run_on_loop(asyncio.wait_for(client.open_response("POST", "/slow", {}), 0.2))
    is_abandoned.set()
    assert send_post(client, "/next").body.startswith(b"/prefix/next")


def test_send_request_after_stray_response_on_idle_connection_uses_new_connection(server, client):
    connections = record_connections(server, "/prefix/a")
    send_post(client, "/a")
    connections[0].sendall(STRAY_RESPONSE)
    for path in "/b", "/c":
        assert send_post(client, path).body.startswith(f"/prefix{path}".encode())


def test_open_response_after_stray_response_on_idle_connection_uses_new_connection(server, client, run_on_loop):
    async def read_body():
        async with await client.open_response("GET", "/b", {}) as response:
            return await response.read()

    connections = record_connections(server, "/prefix/a")
    send_post(client, "/a")
    connections[0].sendall(STRAY_RESPONSE)
    assert run_on_loop(read_body()).startswith(b"/prefix/b")


def test_send_request_with_two_responses_does_not_pass_second_to_next_caller(server, client):
    def respond_twice(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nfirst" + STRAY_RESPONSE)
        return "secret"

    server.routes["/prefix/a"] = respond_twice
    assert send_post(client, "/a").body == b"first"
    assert send_post(client, "/b").body.startswith(b"/prefix/b")


def test_send_request_with_interim_response_returns_final_response(server, client):
    def send_early_hints(handler):
        handler.wfile.write(b"HTTP/1.1 103 Early Hints\r\n\r\n")
        time.sleep(0.2)
        return "secret"

    server.routes["/prefix/a"] = send_early_hints
    assert send_post(client, "/a").body == b"secret"
    assert send_post(client, "/b").body.startswith(b"/prefix/b")


def test_connection_is_reused_until_idle_timeout(server, client, create_client):
    assert get_client_port(client) == get_client_port(client)
    expiring_client = create_client(server.url, idle_timeout_seconds=0.05)
    first_port = get_client_port(expiring_client)
    time.sleep(0.1)
    assert get_client_port(expiring_client) != first_port


def test_idle_connection_is_closed_without_another_request(server, create_client):
    connections = record_connections(server, "/a")
    send_post(create_client(server.url, idle_timeout_seconds=0.05), "/a")
    wait_until(lambda: connections[0].fileno() == -1, timeout=5)


def test_send_request_on_connection_closed_by_server_retries_once(server, client):
    responses = iter(["first", None, "second", None, None, "unused"])  # None closes the connection.
    server.routes["/prefix/a"] = lambda _: next(responses)
    assert [send_post(client, "/a").body for _ in range(2)] == [b"first", b"second"]
    with pytest.raises(HttpError):
        send_post(client, "/a")


@pytest.mark.parametrize("data", [b"", b"not HTTP\r\n", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf"])
def test_send_request_with_malformed_response_raises_502_and_recovers(server, client, data):
    def write_data(handler):
        handler.wfile.write(data)

    server.routes["/prefix/a"] = write_data
    with pytest.raises(HttpError) as raised:
        send_post(client, "/a")
    assert raised.value.status == 502
    assert b"not HTTP" not in raised.value.body
    assert send_post(client).status == 200


def test_send_request_preserves_utf8_and_repeated_headers(server, client):
    server.routes["/prefix/a"] = lambda handler: Response(headers={"X-Id": "|".join(handler.headers.get_all("X-Id"))})
    response = send_post(client, "/a", CIMultiDict([("X-Id", "写真 café"), ("X-Id", "second")]))
    assert server.requests[0].headers["X-Id"].encode("latin-1") == "写真 café".encode()
    assert response.headers["x-id"] == "写真 café|second"


def test_send_request_encodes_path_prefix(server, create_client):
    send_post(create_client(f"{server.url}/a b/caf%C3%A9"), "/x%2Fy")
    assert server.paths == ["/a%20b/caf%C3%A9/x%2Fy"]


def test_send_request_follows_no_redirect_and_stores_no_cookie(server, create_client):
    client = create_client(server.url.replace("127.0.0.1", "localhost"))  # A default jar ignores IP addresses too.
    server.routes |= {"/a": build_redirect("/b"), "/c": Response(headers={"Set-Cookie": "session=1"})}
    assert [send_post(client, path).status for path in ("/a", "/c", "/d")] == [302, 200, 200]
    assert server.paths == ["/a", "/c", "/d"]
    assert "Cookie" not in server.requests[-1].headers


@pytest.mark.parametrize("data", [b"", b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 9\r\n\r\nhalf"])
def test_close_aborts_waiting_and_later_requests(create_client, run_on_loop, data):
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as executor:
        client = create_client(f"http://127.0.0.1:{listener.getsockname()[1]}")
        future = executor.submit(send_post, client)
        with listener.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(data)
            time.sleep(0.1)
            run_on_loop(client.close())
            assert future.exception(5).status == 502
            assert executor.submit(send_post, client).exception(5).status == 502


def test_send_request_over_tls_verifies_certificate_and_reconnects(create_client, tmp_path):
    certificate_path, key_path = create_certificate(tmp_path)
    server_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    server_context.load_cert_chain(certificate_path, key_path)
    with start_server(tls=server_context) as server:
        connections = record_connections(server, "/")
        client = create_client(server.url, ssl.create_default_context(cafile=certificate_path))
        assert send_post(client).body == b"recorded"
        connections[0].shutdown(socket.SHUT_RDWR)
        assert send_post(client).body == b"recorded"
        with pytest.raises(HttpError) as raised:
            send_post(create_client(server.url, ssl.create_default_context()))
        assert b"certificate" in raised.value.body
        assert len(server.requests) == 2
