"""The latency of sequential queries on `flickr` noisy: python -m benchmarks.service.latency ENGINE_URL"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import batched

import numpy as np
import torch
import urllib3
from transformers import AutoTokenizer, SiglipTextModel, logging

from benchmarks import LONG_QUERY_SUFFIX, describe_cpu, get_data_directory, read_rows
from benchmarks.service import (
    PAGE_SIZE,
    WINDOW_SIZE,
    build_plain_request,
    build_rescore_request,
    create_temporary_index,
    index_flickr,
    read_query_texts,
)
from es_acg import open_index
from es_acg.encoders.hub import configure_hub_client
from es_acg.encoders.registry import DEFAULT_MODEL
from es_acg.search.cache import SearchCache
from es_acg.search.pipeline import SearchPipeline
from es_acg.search.request import parse_search_request
from es_acg.storage.engine.client import build_auth_headers
from es_acg.storage.engine.search import EngineSearcher
from es_acg.storage.engine.transport import connect_engine
from es_acg.utils.serialization import encode_json
from tests.support.service import run_service

type SearchFunction = Callable[[str], object]

# The engine's JIT compiler finishes a method after about 15,000 calls, and competes for the same cores until then.
ENGINE_WARM_UP_QUERIES = 20_000


def measure_latencies_ms(function: Callable, items: Iterable) -> list[float]:
    """Return the duration of `function` on each of `items`."""
    latencies = []
    for item in items:
        start_time = time.perf_counter()
        function(item)
        latencies.append(1000 * (time.perf_counter() - start_time))
    return latencies


def measure_interleaved(
    search_functions: dict[str, SearchFunction], round_count: int, query_texts: Sequence[str]
) -> dict[str, list[float]]:
    """Alternate `search_functions` on `query_texts` for `round_count` rounds, so that a drift affects all equally."""
    for search in search_functions.values():  # A warm-up round.
        measure_latencies_ms(search, query_texts)
    latencies = defaultdict(list)
    for _ in range(round_count):
        for name, search in search_functions.items():
            latencies[name] += measure_latencies_ms(search, query_texts)
    return latencies


def build_client_side_search(engine_url: str, index_name: str) -> SearchFunction:
    """Return the baseline: fetch the window with float vectors, encode with `transformers`, sort by dot product."""
    client = connect_engine(engine_url).client
    client.indices.create(index=index_name, mappings={"dynamic": False, "properties": {"tags": {"type": "text"}}})
    rows = read_rows("flickr/images-noisy.jsonl")
    vectors = np.load(get_data_directory() / "flickr/vectors.npy").astype(np.float64).round(8)
    for batch in batched(zip(rows, vectors, strict=True), 500, strict=False):
        operations = []
        for row, vector in batch:
            operations += [{"index": {}}, {**row, "vector": vector.tolist()}]
        client.bulk(index=index_name, operations=operations)
    client.indices.refresh(index=index_name)
    configure_hub_client()
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    model = SiglipTextModel.from_pretrained(DEFAULT_MODEL)

    @torch.inference_mode()
    def run_search(text):
        response = client.search(index=index_name, query=build_plain_request(text)["query"], size=WINDOW_SIZE)
        hits = response["hits"]["hits"]
        tokens = tokenizer([f"a photo of {text}."], padding="max_length", max_length=64, return_tensors="pt")
        scores = np.array([hit["_source"]["vector"] for hit in hits]) @ model(**tokens).pooler_output[0].numpy()
        return [hits[position] for position in np.argsort(-scores)[:PAGE_SIZE]]

    return run_search


def build_search_function(url: str, index_name: str, build_request: Callable[[str], dict]) -> SearchFunction:
    """Return a function that sends `build_request(text)` to `index_name` at `url`, through the official client."""
    client = connect_engine(url).client

    def run_search(text):
        body = build_request(text)
        response = client.search(index=index_name, body=body)
        assert "rescore" not in body or response["acg"]["status"] == "rescored", response["acg"]

    return run_search


def build_engine_only_search(engine_url: str, index_name: str) -> SearchFunction:
    """Return a function that replays the two engine searches of a rescored request, without encoding or parsing."""
    connection = connect_engine(engine_url)
    bodies_by_text = defaultdict(list)

    def record_search(text, body, _preference):
        bodies_by_text[text].append(encode_json(body))
        return connection.send_request("POST", f"/{index_name}/_search", body)

    with open_index(f"{engine_url}/{index_name}") as index:
        for text in read_query_texts():
            searcher = EngineSearcher(index_name, partial(record_search, text), index.storage.get_metadata)
            SearchPipeline(searcher, SearchCache(0)).execute_search(parse_search_request(build_rescore_request(text)))
    pool = urllib3.PoolManager(headers={"Content-Type": "application/json", **build_auth_headers()})

    def replay_searches(text):
        for body in bodies_by_text[text]:
            pool.request("POST", f"{engine_url}/{index_name}/_search", body)

    return replay_searches


def print_latencies(latencies_by_name: dict[str, list[float]], reference_name: str) -> None:
    reference_median = np.median(latencies_by_name[reference_name])
    print(f"| | median, ms | p99, ms | median relative to “{reference_name}” |\n|---|---|---|---|")
    for name, latencies in latencies_by_name.items():
        median, p99 = np.percentile(latencies, [50, 99])
        print(f"| {name} | {median:.2f} | {p99:.1f} | {median / reference_median:.2f} |")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine_url")
    parser.add_argument("--rounds", type=int, default=6, help="the number of passes over the 20 queries")
    parser.add_argument(
        "--warm-up", type=int, default=ENGINE_WARM_UP_QUERIES, metavar="N", help="queries sent to the engine first"
    )
    arguments = parser.parse_args()
    engine_url = arguments.engine_url
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    print(describe_cpu(), end="\n\n")
    with create_temporary_index(engine_url) as index_name, create_temporary_index(engine_url) as baseline_index_name:
        target = f"{engine_url}/{index_name}"
        index_flickr(target)
        client_side_search = build_client_side_search(engine_url, baseline_index_name)
        engine_only_search = build_engine_only_search(engine_url, index_name)
        query_texts = read_query_texts()
        measure_latencies_ms(engine_only_search, query_texts * (arguments.warm_up // len(query_texts)))

        with run_service(target, "--cache-mb", 0) as service:
            build_service_search = partial(build_search_function, service.url, index_name)
            search_functions = {
                "es-acg": build_service_search(build_rescore_request),
                "of which the engine": engine_only_search,
                "es-acg, a long query": build_service_search(
                    lambda text: build_rescore_request(text, query_text=text + LONG_QUERY_SUFFIX)
                ),
                "client-side baseline": client_side_search,
            }
            print_latencies(measure_interleaved(search_functions, arguments.rounds, query_texts), "es-acg")

        with run_service(target) as service:
            build_service_search = partial(build_search_function, service.url, index_name)
            search_functions = {
                "plain search, through the service": build_service_search(build_plain_request),
                "plain search, direct": build_search_function(engine_url, index_name, build_plain_request),
                "repeated query": build_service_search(build_rescore_request),
                "its next page": build_service_search(partial(build_rescore_request, start=PAGE_SIZE)),
            }
            measure_interleaved(search_functions, 15, query_texts)  # Warms up the engine for these requests.
            latencies = measure_interleaved(search_functions, 3 * arguments.rounds, query_texts)
            print_latencies(latencies, "plain search, through the service")


if __name__ == "__main__":
    main()
