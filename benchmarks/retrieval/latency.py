"""The latency of a new hybrid query on `shop`, beside the client-side recipe."""

from itertools import batched

import torch
from transformers import AutoTokenizer, SiglipTextModel, logging

from benchmarks import describe_cpu
from benchmarks.retrieval.datasets import DATASETS, Dataset, index_dataset
from benchmarks.retrieval.peers import fuse_reciprocal_ranks
from benchmarks.service import PAGE_SIZE, build_plain_request, build_rescore_request, create_temporary_index
from benchmarks.service.latency import SearchFunction, measure_interleaved, measure_latencies_ms, print_latencies
from es_acg import Reranker
from es_acg.encoders.hub import configure_hub_client
from es_acg.encoders.registry import DEFAULT_MODEL
from es_acg.storage.engine.transport import connect_engine
from tests.support.service import run_service

# The number of hits that the recipe takes from each of its two searches.
RECIPE_DEPTH = 100


def build_recipe_search(dataset: Dataset, engine_url: str, index_name: str, *, is_opensearch: bool) -> SearchFunction:
    """Index `dataset` as `index_name` with the engine's default vector field, and return the client-side recipe.

    The recipe encodes the text with `transformers`, sends BM25 and kNN in one `_msearch`, and fuses them with RRF.
    """
    client = connect_engine(engine_url).client
    dimensions = dataset.vectors.shape[1]
    if is_opensearch:
        method = {"name": "hnsw", "engine": "lucene", "space_type": "cosinesimil"}
        settings, vector_field = {"index.knn": True}, {"type": "knn_vector", "dimension": dimensions, "method": method}
    else:
        settings, vector_field = {}, {"type": "dense_vector", "dims": dimensions, "similarity": "cosine"}
    client.indices.create(index=index_name, settings=settings, mappings={"properties": {"vector": vector_field}})
    for batch in batched(zip(dataset.rows, dataset.vectors, strict=True), 500, strict=False):
        operations = []
        for row, vector in batch:
            operations += [{"index": {"_id": row["id"]}}, {**row, "vector": vector.tolist()}]
        assert not client.bulk(index=index_name, operations=operations)["errors"]
    client.indices.refresh(index=index_name)

    configure_hub_client()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    model = SiglipTextModel.from_pretrained(DEFAULT_MODEL)

    @torch.inference_mode()
    def run_search(text):
        tokens = tokenizer([f"a photo of {text}."], padding="max_length", max_length=64, return_tensors="pt")
        vector = model(**tokens).pooler_output[0].tolist()
        if is_opensearch:
            knn_request = {"query": {"knn": {"vector": {"vector": vector, "k": RECIPE_DEPTH}}}}
        else:
            knn_request = {"knn": {"field": "vector", "query_vector": vector, "k": RECIPE_DEPTH}}
        options = {"size": RECIPE_DEPTH, "_source": {"excludes": ["vector"]}}
        searches = [{}, build_plain_request(text) | options, {}, knn_request | options]
        responses = client.msearch(index=index_name, searches=searches)["responses"]
        text_hits, knn_hits = ({hit["_id"]: hit for hit in response["hits"]["hits"]} for response in responses)
        hits = text_hits | knn_hits
        return [hits[document_id] for document_id in fuse_reciprocal_ranks(text_hits, knn_hits)[:PAGE_SIZE]]

    return run_search


def print_latency_table(engine_url: str, query_count: int, round_count: int, warm_up_count: int) -> None:
    """Print the latencies on the engine at `engine_url`, with es-acg's caches off.

    Args:
        engine_url: The engine's URL.
        query_count: The number of queries, evenly spaced among those of `shop`.
        round_count: The number of timed passes over the queries.
        warm_up_count: The number of hybrid queries that warm up the engine's JIT compiler first.
    """
    dataset = DATASETS["shop"]
    all_texts = list(dataset.queries.values())
    texts = [all_texts[position * len(all_texts) // query_count] for position in range(query_count)]
    with (
        index_dataset(dataset, engine_url) as index,
        create_temporary_index(engine_url) as recipe_index_name,
        run_service(f"{engine_url}/{index.name}", "--cache-mb", 0) as service,
    ):
        reranker = Reranker(index, cache_bytes=0)
        client = connect_engine(service.url).client
        is_opensearch = "knn_vector" in str(client.indices.get_mapping(index=index.name))

        def search_service(text):
            summary = client.search(index=index.name, body=build_rescore_request(text, retrieval="hybrid"))["acg"]
            assert (summary["status"], summary["retrieval"]) == ("rescored", "hybrid"), summary

        search_functions = {
            "es-acg, through the service": search_service,
            "es-acg, in Python": lambda text: reranker.search(text, size=PAGE_SIZE),
            "client-side recipe": build_recipe_search(
                dataset, engine_url, recipe_index_name, is_opensearch=is_opensearch
            ),
        }
        measure_latencies_ms(search_functions["es-acg, in Python"], texts * (warm_up_count // len(texts)))
        print(describe_cpu(), end="\n\n")
        print_latencies(measure_interleaved(search_functions, round_count, texts), "es-acg, through the service")
