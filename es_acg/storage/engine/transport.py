"""Requests to Elasticsearch 8 and 9 and to OpenSearch, through the official client. Only this module imports it."""

import logging
from collections.abc import Sequence
from copy import copy
from typing import Any, override

import elasticsearch
from elastic_transport import JsonSerializer, SerializerCollection, Urllib3HttpNode

from es_acg.document import Json
from es_acg.errors import EsAcgError, IndexUnavailableError, InvalidInputError, format_exception
from es_acg.storage.engine.client import (
    BATCH_RETRY_DELAYS_SECONDS,
    TransientEngineError,
    build_auth_headers,
    call_with_retry,
    convert_engine_error,
    describe_engine_error,
    get_ca_file,
)
from es_acg.utils.serialization import decode_json

logging.getLogger("elastic_transport").addHandler(logging.NullHandler())

_REQUEST_TIMEOUT_SECONDS = 120


class _CompatibleHttpNode(Urllib3HttpNode):
    """Sends plain media types and adds the product header to responses, so that the client accepts every engine."""

    @override
    def perform_request(self, method: str, target: str, body: Any = None, headers: Any = None, **options: Any) -> Any:  # type: ignore[override]
        headers = headers.copy()
        for name in ("accept", "content-type"):
            if name in headers:
                headers[name] = "application/x-ndjson" if "ndjson" in headers[name] else "application/json"
        response = super().perform_request(method, target, body, headers, **options)
        response.meta.headers["x-elastic-product"] = "Elasticsearch"
        return response


class _LosslessJsonSerializer(JsonSerializer):
    @override
    def json_loads(self, data: bytes) -> Any:
        return decode_json(data)


class EngineConnection:
    """Sends requests with retries, and converts the engine's errors.

    Args:
        client: Provides the nodes, credentials and timeouts. It is not changed.
        owns_client: Whether `close` closes `client`.
    """

    def __init__(self, client: elasticsearch.Elasticsearch, *, owns_client: bool = False) -> None:
        if not isinstance(client, elasticsearch.Elasticsearch):
            raise InvalidInputError(
                f"client must be an elasticsearch.Elasticsearch, not {type(client).__name__}. "
                "For OpenSearch, pass the index URL and no client."
            )
        self.client = client.options(ignore_status=())
        self._owns_client = owns_client
        # The user's serializer may round numbers or parse dates, and a later write would store the result.
        lossless = dict.fromkeys(("application/json", "application/vnd.elasticsearch+json"), _LosslessJsonSerializer())
        transport = copy(client.transport)
        transport.serializers = SerializerCollection({**client.transport.serializers.serializers, **lossless})
        self.client._transport = transport

    @property
    def url(self) -> str:
        """The URL of the client's first node, without credentials."""
        return self.client.transport.node_pool.all()[0].base_url

    def send_request(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        retry_delays: Sequence[float] = BATCH_RETRY_DELAYS_SECONDS,
        **parameters: Any,
    ) -> Json:
        """Send a request, and return the parsed response.

        Args:
            method: The HTTP method.
            path: The URL's path, already quoted.
            body: A JSON value, or the lines of a bulk request.
            retry_delays: The seconds to wait before each retry, while the engine is unreachable or overloaded.
            **parameters: The URL's query parameters.
        """
        headers = {"accept": "application/json"}
        if body is not None:
            headers["content-type"] = "application/x-ndjson" if path.endswith("/_bulk") else "application/json"

        def send_once() -> Json:
            try:
                response = self.client.perform_request(method, path, params=parameters, headers=headers, body=body).body
                if isinstance(response, dict):
                    return response
                failure: EsAcgError = IndexUnavailableError(self._describe_invalid_response())
            except (elasticsearch.ApiError, elasticsearch.TransportError) as error:
                failure = self._convert_client_error(error)
            raise failure  # Outside the handler, so that it keeps no reference to an error that shows credentials.

        return call_with_retry(send_once, TransientEngineError, retry_delays)

    def close(self) -> None:
        """Close the client, unless it is the caller's own."""
        if self._owns_client:
            self.client.close()

    def _convert_client_error(self, error: Exception) -> EsAcgError:
        if isinstance(error, elasticsearch.ApiError):
            # A proxy's error page may echo the request's headers, including credentials, so it is never shown.
            cause = error.body.get("error") if isinstance(error.body, dict) else None
            is_unsupported = isinstance(error, elasticsearch.UnsupportedProductError)
            if is_unsupported or "media_type_header" in describe_engine_error(cause):
                return InvalidInputError("client is not compatible with this engine. Pass the index URL and no client.")
            return convert_engine_error(error.status_code, cause or "no reason in the response")
        if isinstance(error, elasticsearch.SerializationError):
            return TransientEngineError(self._describe_invalid_response())
        if isinstance(error, elasticsearch.SSLError):
            return IndexUnavailableError(
                f"TLS with {self.url} failed ({error.message}). Check the URL, and the CA in ES_ACG_CA_CERTS."
            )
        return TransientEngineError(
            f"No response from the engine at {self.url} ({error}). Check the URL, and that the engine is running."
        )

    def _describe_invalid_response(self) -> str:
        return f"{self.url} did not respond with a JSON object, as an engine would. Check the URL and port."


def connect_engine(engine_url: str) -> EngineConnection:
    """Return a connection to `engine_url`, with the credentials and the CA file from the environment."""
    options: Json = {"headers": build_auth_headers()}
    if ca_file := get_ca_file(engine_url):
        options["ca_certs"] = ca_file
    try:
        client = elasticsearch.Elasticsearch(
            engine_url,
            node_class=_CompatibleHttpNode,
            request_timeout=_REQUEST_TIMEOUT_SECONDS,
            max_retries=0,
            **options,
        )
    except (ValueError, OSError) as error:
        raise InvalidInputError(
            f"Cannot connect to {engine_url} ({format_exception(error)}). Check the URL and ES_ACG_CA_CERTS."
        ) from None
    return EngineConnection(client, owns_client=True)
