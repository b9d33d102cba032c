"""Linear solvers that compute the random walks from all nodes of a graph at once."""

from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array, diags_array, eye_array, vstack

from es_acg.annotation.dataset import build_csr_matrix, select_top_k
from es_acg.annotation.graph import ImageGraph
from es_acg.linalg import Indices, Mask, Matrix, Vector

MAX_TABLE_ENTRIES = 20_000_000

_MAX_ENTRIES_PER_SOLVE = 2**19
_WALK_BATCH_SIZE = 4096


def solve_laplacian_system(graph: ImageGraph, damping: float, right_hand_side: Matrix, tolerance: float) -> Matrix:
    """Solve (D - damping A) X = right_hand_side by conjugate gradients, on all columns together.

    Args:
        graph: Gives the degree matrix D and the adjacency matrix A.
        damping: In (0, 1].
        right_hand_side: Shape (node_count, column_count).
        tolerance: The relative residual norm at which a column has converged.
    """
    node_count = len(right_hand_side)
    preconditioner = diags_array(graph.degrees**-0.5)
    system = (eye_array(node_count) - damping * preconditioner @ graph.adjacency @ preconditioner).tocsr()
    residual = preconditioner @ right_hand_side
    solution = np.zeros_like(residual)
    direction = residual.copy()
    squared_norms = np.einsum("ij,ij->j", residual, residual)
    target_squared_norms = squared_norms * tolerance**2
    for _ in range(node_count + 100):
        is_active = squared_norms > target_squared_norms
        if not is_active.any():
            break
        product = system @ direction
        step_sizes = _divide_where(squared_norms, np.einsum("ij,ij->j", direction, product), is_active)
        solution += step_sizes * direction
        product *= step_sizes
        residual -= product
        previous_squared_norms = squared_norms
        squared_norms = np.einsum("ij,ij->j", residual, residual)
        direction *= _divide_where(squared_norms, previous_squared_norms, is_active)
        direction += residual
    unscaled_solution: Matrix = preconditioner @ solution
    return unscaled_solution


def build_feature_word_table(graph: ImageGraph, compute_columns: Callable[[Indices], Matrix]) -> csr_array:
    """Return a score table of shape (feature_count, word_count).

    If it would exceed `MAX_TABLE_ENTRIES`, each feature keeps only its highest scores.

    Args:
        graph: The graph whose features and words index the table.
        compute_columns: Takes n word nodes, and returns scores of shape (node_count, n).
    """
    max_row_entries = max(64, MAX_TABLE_ENTRIES // graph.feature_count)
    batch_size = max(16, _MAX_ENTRIES_PER_SOLVE // graph.adjacency.shape[0])
    score_blocks = []
    word_blocks = []
    for start in range(0, graph.word_count, batch_size):
        words = np.arange(graph.word_count, dtype=np.int32)[start : start + batch_size]
        scores = compute_columns(graph.word_nodes[words])[: graph.feature_count]
        score_blocks.append(scores)
        word_blocks.append(np.broadcast_to(words, scores.shape))
        is_last_batch = start + batch_size >= graph.word_count
        if is_last_batch or sum(block.shape[1] for block in score_blocks) > 1.5 * max_row_entries:
            top_columns = select_top_k(np.hstack(score_blocks), max_row_entries)
            score_blocks = [np.take_along_axis(np.hstack(score_blocks), top_columns)]
            word_blocks = [np.take_along_axis(np.hstack(word_blocks), top_columns)]
    return build_csr_matrix(word_blocks[0], score_blocks[0], graph.word_count)


def compute_expected_visits(transition: csr_array, starts: csr_array, tolerance: float) -> csr_array:
    """Return the expected visits to each node before a restart: starts (I + transition + transition² + ...).

    Args:
        transition: Shape (node_count, node_count), already multiplied by the probability of not restarting.
        starts: Shape (walk_count, node_count), the initial distribution of each walk.
        tolerance: An entry of a term is dropped if it is below `tolerance` times the out-degree of its node.
    """
    thresholds = tolerance * np.maximum(np.diff(transition.indptr), 1)
    batch_totals = []
    for start in range(0, starts.shape[0], _WALK_BATCH_SIZE):
        total = term = starts[start : start + _WALK_BATCH_SIZE]
        while term.nnz:
            term = term @ transition
            term = prune_entries(term, thresholds[term.indices])
            total = total + term
        batch_totals.append(total)
    return vstack(batch_totals, format="csr")


def prune_entries(matrix: csr_array, threshold: float | Vector) -> csr_array:
    """Remove the entries of `matrix` that are below `threshold`, in place, and return `matrix`."""
    matrix.data[matrix.data < threshold] = 0
    matrix.eliminate_zeros()
    return matrix


def build_transition_matrix(adjacency: csr_array) -> csr_array:
    """Return `adjacency` with each non-empty row scaled to sum to 1."""
    return csr_array(diags_array(1 / np.maximum(adjacency.sum(axis=1), 1)) @ adjacency)


def _divide_where(numerator: Vector, denominator: Vector, mask: Mask) -> Vector:
    quotient: Vector = np.divide(numerator, denominator, out=np.zeros_like(numerator), where=mask)
    return quotient
