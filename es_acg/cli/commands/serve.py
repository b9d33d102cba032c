"""`es-acg serve`: run the HTTP service."""

import argparse
import logging

from es_acg.cli.console import configure_logging
from es_acg.cli.options import build_number_parser
from es_acg.service.config import ServiceConfig
lazy from es_acg.service.server import run_server

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `serve` to `parser`."""
    parser.add_argument(
        "--host", default=ServiceConfig.host, help="the host name or IP address to listen on (default: %(default)s)"
    )
    parser.add_argument(
        "--port",
        type=build_number_parser(int, 0, 65535),
        default=ServiceConfig.port,
        help="the port to listen on; 0 selects a free one (default: %(default)s)",
    )
    parser.add_argument(
        "--workers",
        type=build_number_parser(int, 1, 256),
        default=ServiceConfig.workers,
        metavar="N",
        help="the number of worker processes (default: %(default)s)",
    )
    parser.add_argument(
        "--budget",
        type=build_number_parser(float, 0),
        default=ServiceConfig.budget_seconds,
        metavar="SECONDS",
        help="the time limit for re-ranking, after which hits are returned in text order (default: %(default)s)",
    )
    parser.add_argument(
        "--cache-mb",
        type=build_number_parser(int, 0),
        default=ServiceConfig.cache_bytes // 2**20,
        metavar="N",
        help="the size of each worker's search cache; 0 disables it (default: %(default)s)",
    )
    parser.add_argument("--tls-cert", metavar="FILE", help="serve HTTPS with this PEM certificate")
    parser.add_argument("--tls-key", metavar="FILE", help="its private key, unless the certificate file contains it")


def run_command(arguments: argparse.Namespace) -> None:
    """Run the service with the options in `arguments`, until SIGTERM or Ctrl-C."""
    if arguments.tls_key and not arguments.tls_cert:
        arguments.usage_error("--tls-key requires --tls-cert")
    configure_logging()
    config = ServiceConfig(
        target=arguments.index,
        host=arguments.host,
        port=arguments.port,
        workers=arguments.workers,
        budget_seconds=arguments.budget,
        cache_bytes=arguments.cache_mb * 2**20,
        tls_cert=arguments.tls_cert,
        tls_key=arguments.tls_key,
    )
    run_server(config, lambda url: logger.info("Serving on %s", url))
