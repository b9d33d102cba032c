"""The service's entry point: the listening socket, the worker supervisor and graceful shutdown."""

import asyncio
import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import ssl
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from aiohttp import web

from es_acg.errors import EsAcgError, InvalidInputError, format_exception
from es_acg.service.app import create_app
from es_acg.service.config import ServiceConfig
from es_acg.service.metrics import METRICS_DIRECTORY_VARIABLE
from es_acg.service.protocol import MAX_HEADER_BYTES
from es_acg.utils.process import limit_blas_threads

logger = logging.getLogger(__name__)

# How long requests in flight may run after SIGTERM.
SHUTDOWN_TIMEOUT_SECONDS = 25
_LISTEN_BACKLOG = 1024


def run_server(config: ServiceConfig, on_ready: Callable[[str], None] = lambda _: None) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the requests in flight.

    This is an entry point: it installs signal handlers, and limits the BLAS threads of the process.

    Args:
        config: The index, the socket and the limits.
        on_ready: Is called with the service's URL once every worker accepts requests.
    """
    _create_tls_context(config)  # An invalid certificate fails here, before any worker starts.
    family = socket.AF_INET
    url_host = config.host
    if ":" in config.host:
        family = socket.AF_INET6
        url_host = f"[{config.host}]"
    try:
        listener = socket.create_server((config.host, config.port), family=family, backlog=_LISTEN_BACKLOG)
    except OSError as error:
        raise InvalidInputError(
            f"Cannot listen on {config.host}:{config.port} ({format_exception(error)}). Use another --host or --port."
        ) from None
    scheme = "https" if config.tls_cert else "http"
    url = f"{scheme}://{url_host}:{listener.getsockname()[1]}"
    run_workers = _run_worker if config.workers == 1 else _supervise_workers
    with listener:
        run_workers(config, listener, lambda: on_ready(url))


def _run_worker(config: ServiceConfig, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    limit_blas_threads()
    web.run_app(
        create_app(config),
        sock=listener,
        ssl_context=_create_tls_context(config),
        backlog=_LISTEN_BACKLOG,
        shutdown_timeout=SHUTDOWN_TIMEOUT_SECONDS,
        print=lambda *_: on_ready(),  # aiohttp prints its banner once it accepts connections.
        access_log=None,
        auto_decompress=False,
        max_line_size=MAX_HEADER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
        loop=asyncio.new_event_loop(),
    )


def _run_worker_process(config: ServiceConfig, listener: socket.socket, status_pipe: Connection) -> None:
    """Run a supervised worker. It sends None on `status_pipe` when it is ready, or the error if it cannot start."""
    logging.basicConfig(format="%(message)s")
    threading.Thread(target=_terminate_with_parent, daemon=True).start()
    try:
        _run_worker(config, listener, lambda: status_pipe.send(None))
    except EsAcgError as error:
        status_pipe.send(str(error))


def _terminate_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _supervise_workers(config: ServiceConfig, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Run `config.workers` processes on `listener`, and replace any that exits. Unlike gunicorn, it runs on Windows."""
    context = multiprocessing.get_context("spawn")
    workers: list[BaseProcess] = []

    def start_worker() -> None:
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_run_worker_process, args=(config, listener, sender))
        workers.append(process)
        process.start()
        sender.close()
        try:
            error_message = receiver.recv()
        except EOFError:
            error_message = "A worker exited during startup. Run with --workers 1 to see the cause."
        if error_message:
            raise EsAcgError(error_message)

    for signal_number in signal.SIGTERM, signal.SIGINT:
        signal.signal(signal_number, lambda *_: sys.exit(0))
    with tempfile.TemporaryDirectory(prefix="es-acg-metrics-") as metrics_directory:
        os.environ[METRICS_DIRECTORY_VARIABLE] = metrics_directory
        try:
            for _ in range(config.workers):
                start_worker()
            on_ready()
            while multiprocessing.connection.wait([worker.sentinel for worker in workers]):
                exited_workers = [worker for worker in workers if not worker.is_alive()]
                for worker in exited_workers:
                    logger.warning("A worker exited with code %s. Starting a replacement.", worker.exitcode)
                    workers.remove(worker)
                    start_worker()
        finally:
            for worker in workers:
                worker.terminate()
            for worker in workers:
                worker.join()


def _create_tls_context(config: ServiceConfig) -> ssl.SSLContext | None:
    if not config.tls_cert:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(config.tls_cert, config.tls_key)
    except OSError as error:
        raise InvalidInputError(
            f"Cannot load the TLS certificate {config.tls_cert} and its key ({format_exception(error)}). "
            "--tls-cert and --tls-key must name PEM files."
        ) from None
    return context
