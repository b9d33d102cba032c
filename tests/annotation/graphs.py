"""Small random graphs, on which a dense reference implementation is fast."""

import numpy as np

from es_acg.annotation.dataset import build_incidence_matrix
from es_acg.annotation.graph import build_image_graph, build_word_edges, compute_ala_similarity
from es_acg.annotation.neighbors import StandardizedNeighborIndex


def generate_graph(seed, features_per_image=1, has_word_edges=False, image_count=40, word_count=9):
    """Return a graph, and the neighbors in it of five query images."""
    random = np.random.default_rng(seed)
    tag_sets = [{image % word_count, *random.choice(word_count, 2)} for image in range(image_count)]
    tags = build_incidence_matrix(tag_sets, word_count)
    index = StandardizedNeighborIndex(random.normal(size=(image_count * features_per_image, 4)), 3)
    word_edges = build_word_edges(compute_ala_similarity(tags), 3) if has_word_edges else None
    graph = build_image_graph(index.knn_graph, np.arange(image_count).repeat(features_per_image), tags, word_edges)
    queries = random.normal(size=(5 * features_per_image, 4))
    return graph, index.find_neighbors(queries).reshape(5, features_per_image, 3)
