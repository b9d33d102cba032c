"""The options of a ranking. `es_acg.search.request.parse_ranking_options` validates a caller's values."""

from dataclasses import dataclass

DISTANCE_NAMES = ("acg", "visual", "text", "visual+text")
GRAPH_NAMES = ("window", "paper")
MAX_ANCHOR_COUNT = 200
MAX_CONCEPT_LENGTH = 200


@dataclass(frozen=True)
class RankingOptions:
    """The caller's choices for one ranking.

    Attributes:
        ranker: A key of `rankers.base.RANKERS`.
        distance: One of `DISTANCE_NAMES`.
        concept: A word or phrase that narrows the query to one sense.
        text_weight: The weight of the text order in the final score, in [0, 1]. At 1, the order is the text order.
        anchors: The maximum number of anchor concepts.
        damping: The rate at which an image's weight diffuses to related concepts, in [0, 1).
        graph: `window` builds the concept graph from the candidates alone, and `paper` from second-round searches
            and an SVM. None selects `paper` for the paper's rankers with the `acg` distance, and otherwise `window`.
    """

    ranker: str = "default"
    distance: str = "acg"
    concept: str | None = None
    text_weight: float = 0.0
    anchors: int = 25
    damping: float = 0.5
    graph: str | None = None
