"""MAP on one shard and on three, over every node of a cluster: python -m benchmarks.service.shards ENGINE_URL"""

import sys

import ir_measures

from benchmarks import get_data_directory, read_flickr_queries
from benchmarks.service import WINDOW_SIZE, build_rescore_request, create_temporary_index, index_flickr
from es_acg.storage.engine.transport import connect_engine
from tests.support.service import run_service


def measure_mean_average_precision(engine_url: str, shard_count: int) -> float:
    connection = connect_engine(engine_url)
    scores_by_query = {}
    with create_temporary_index(engine_url) as index_name:
        target = f"{engine_url}/{index_name}"
        template = {"index_patterns": [index_name], "template": {"settings": {"number_of_shards": shard_count}}}
        connection.send_request("PUT", f"/_index_template/{index_name}", template)
        index_flickr(target)
        connection.send_request("DELETE", f"/_index_template/{index_name}")
        health = connection.send_request("GET", f"/_cluster/health/{index_name}")
        print(f"{health['active_primary_shards']} shards on {health['number_of_data_nodes']} nodes: ", end="")
        with run_service(target) as service:
            client = connect_engine(service.url).client
            for query_id, text in read_flickr_queries().items():
                body = {**build_rescore_request(text), "size": 10 * WINDOW_SIZE, "_source": False}
                hits = client.search(index=index_name, body=body)["hits"]["hits"]
                scores_by_query[query_id] = {hit["_id"]: -float(rank) for rank, hit in enumerate(hits)}
    qrels = ir_measures.read_trec_qrels(str(get_data_directory() / "flickr/qrels-noisy.txt"))
    return ir_measures.calc_aggregate([ir_measures.AP], qrels, scores_by_query)[ir_measures.AP]


def main() -> None:
    for shard_count in 1, 3:
        print(f"MAP {measure_mean_average_precision(sys.argv[1], shard_count):.4f}")


if __name__ == "__main__":
    main()
