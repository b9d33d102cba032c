"""The precomputed random walk on the corel5k graph, compared with one personalized PageRank for each image."""

import igraph
import numpy as np
from scipy.sparse import coo_array, csr_matrix, triu
from sknetwork.ranking import PageRank

from benchmarks import describe_cpu, time_call
from benchmarks.annotation import splits
from es_acg.annotation.graph import ImageGraph, build_image_graph
from es_acg.annotation.methods.rwr import RwrScorer
from es_acg.annotation.neighbors import StandardizedNeighborIndex
from es_acg.annotation.options import DEFAULT_RESTART_PROBABILITY

BASELINE_IMAGE_COUNT = 100
DAMPING = 1 - DEFAULT_RESTART_PROBABILITY


def build_edges_with_query(graph: ImageGraph, neighbors: np.ndarray) -> np.ndarray:
    """Return an edge list of shape (edge_count, 2). The last two nodes are the query's feature and its image."""
    feature_node = graph.adjacency.shape[0]
    query_edges = [[feature_node, node] for node in (*neighbors, feature_node + 1)]
    return np.vstack([np.column_stack(triu(graph.adjacency).nonzero()), query_edges])


def time_igraph(edges: np.ndarray) -> tuple[list[float], float]:
    graph = igraph.Graph(edges=edges.tolist())
    return time_call(lambda: graph.personalized_pagerank(damping=DAMPING, reset_vertices=graph.vcount() - 1))


def time_scikit_network(edges: np.ndarray) -> tuple[np.ndarray, float]:
    directed = coo_array((np.ones(len(edges)), edges.T), shape=(edges.max() + 1,) * 2)
    adjacency = csr_matrix(directed + directed.T)
    pagerank = PageRank(DAMPING, n_iter=100)
    return time_call(lambda: pagerank.fit_predict(adjacency, {edges.max(): 1}))


def main() -> None:
    rows, vectors, is_test = splits.load_corel5k()
    neighbor_index = StandardizedNeighborIndex(vectors[~is_test], 3)
    tags = splits.build_tag_matrix([row["tags"] for row in rows], splits.collect_words(rows))[~is_test]
    graph = build_image_graph(neighbor_index.knn_graph, np.arange(tags.shape[0]), tags, None)
    neighbors, search_seconds = time_call(lambda: neighbor_index.find_neighbors(vectors[is_test]))
    scorer, setup_seconds = time_call(lambda: RwrScorer(graph, DEFAULT_RESTART_PROBABILITY))
    runs = [time_call(lambda: scorer.score_words(neighbors[:, None])) for _ in range(9)]
    scores = runs[0][0][:BASELINE_IMAGE_COUNT]
    seconds_per_image = np.median([seconds for _, seconds in runs]) / len(neighbors)
    print(f"{describe_cpu()}; {graph.adjacency.shape[0]:,} nodes")
    print(f"es-acg: {seconds_per_image * 1e6:.1f} µs per image, after solving once in {setup_seconds:.2f} s")
    print(
        f"Neighbor search, which every implementation needs: {search_seconds / len(neighbors) * 1e6:.0f} µs per image"
    )
    for name, time_baseline in (("igraph", time_igraph), ("scikit-network", time_scikit_network)):
        results = [time_baseline(build_edges_with_query(graph, row)) for row in neighbors[:BASELINE_IMAGE_COUNT]]
        baseline_seconds = np.median([seconds for _, seconds in results])
        baseline_scores = np.array([np.asarray(ranks)[graph.word_nodes] for ranks, _ in results])
        max_error = (np.abs(baseline_scores - scores).max(axis=1) / baseline_scores.max(axis=1)).max()
        print(
            f"{name}: {baseline_seconds * 1e6:,.0f} µs, {baseline_seconds / seconds_per_image:,.0f} times es-acg; "
            f"the largest difference is {max_error:.0e} of the top score"
        )


if __name__ == "__main__":
    main()
