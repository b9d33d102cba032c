"""Adds snippets and hit counts from a MediaWiki, for the frequent words and word pairs of an index.

A document's feature `snippets` is a list of `{"query": "giant panda", "title": ..., "text": ...}`.

`IndexMetadata.fitted["hit_counts"]` holds the wiki's hit counts. Each word is in lower case, in its most frequent
spelling:

    {"source": API_URL, "total": 7000000, "words": {"giant": 9000, "panda": 800}, "pairs": [["giant", "panda", 500]]}

Both words of a pair are in `words`, no count exceeds `total`, and a count may be zero.
"""

from dataclasses import replace
from itertools import combinations, islice

import msgspec
import numpy as np
from scipy.sparse import triu

from es_acg.crawlers.mediawiki import MediaWikiClient, WikiSearchResult
from es_acg.document import Json
from es_acg.errors import ItemError
from es_acg.jobs.lexicon import Lexicon, extract_text_terms
from es_acg.report import Outcome, Report
from es_acg.storage.base import DocumentFilter, IndexHandle, Projection, Storage, StoredDocument, UpdateAction
from es_acg.storage.features import Feature, add_derived_features, hash_document_id
from es_acg.storage.metadata import IndexMetadata
from es_acg.storage.updates import DocumentUpdate, apply_updates

# Word frequencies are counted on a sample of this many documents.
MAX_SAMPLE_SIZE = 50_000
# A document gets a snippet for this many of its word pairs, and for this many of its words.
SNIPPETS_PER_QUERY_LENGTH = 3

# One word, or a pair.
type WikiQuery = tuple[str, ...]


def add_snippets(
    index: IndexHandle,
    api_url: str,
    *,
    words: int = 300,
    pairs: int = 300,
    delay: float = 0.2,
    report: Report | None = None,
) -> Report:
    """Replace the wiki snippets and hit counts of `index`. Nothing is written until the wiki has answered every query.

    Args:
        index: The index.
        api_url: The URL of the wiki's `api.php`.
        words: How many of the most frequent words to search for.
        pairs: How many of the most frequent pairs of those words to search for.
        delay: The seconds between a response and the next request.
        report: A report to update while the job runs.
    """
    storage = index.storage
    report = report or Report()
    metadata = storage.get_metadata()
    wiki = MediaWikiClient(api_url, delay)
    article_count, page_count = wiki.fetch_page_counts()
    storage.refresh_index()
    queries = _select_queries(storage, metadata, words, pairs)
    report.total = len(queries) + storage.count_documents(DocumentFilter())
    results = _search_wiki(wiki, queries, report)

    plan_action = _SnippetAssigner(metadata, results, report).plan_action
    projection = Projection(metadata.fields.text_and_tags, [Feature.PAGES, Feature.SNIPPETS])
    updates = (
        DocumentUpdate(document.document_id, document, plan_action, document.document_id)
        for document in storage.scan_documents(DocumentFilter(), projection)
    )
    apply_updates(storage, updates, report, storage.write_features)
    storage.refresh_index()

    hit_counts = _serialize_hit_counts(wiki.url, article_count, page_count, results)
    metadata = storage.get_metadata()
    storage.save_metadata(replace(metadata, fitted={**metadata.fitted, "hit_counts": hit_counts}))
    return report


def _select_queries(storage: Storage, metadata: IndexMetadata, max_words: int, max_pairs: int) -> list[WikiQuery]:
    """Return the words with the highest document frequency, and then their pairs. Each is in two or more documents."""
    field_names = metadata.fields.text_and_tags
    lexicon = Lexicon()
    for document in islice(storage.scan_documents(DocumentFilter(), Projection(field_names)), MAX_SAMPLE_SIZE):
        lexicon.add_document(extract_text_terms(document.fields, field_names, metadata))
    vocabulary, term_matrix = lexicon.build_vocabulary(min_document_count=2)
    if not vocabulary:
        return []
    top_columns = np.argsort(-term_matrix.sum(axis=0), kind="stable")[:max_words]
    top_words = [vocabulary[column] for column in top_columns]
    term_matrix = term_matrix[:, top_columns]
    pair_counts = triu(term_matrix.T @ term_matrix, 1, format="coo")
    pair_order = np.lexsort((pair_counts.col, pair_counts.row, -pair_counts.data))[:max_pairs]
    top_pairs = [
        (top_words[pair_counts.row[position]], top_words[pair_counts.col[position]])
        for position in pair_order
        if pair_counts.data[position] > 1
    ]
    return [*zip(top_words), *top_pairs]


def _search_wiki(wiki: MediaWikiClient, queries: list[WikiQuery], report: Report) -> dict[WikiQuery, WikiSearchResult]:
    results: dict[WikiQuery, WikiSearchResult] = {}
    for query in queries:
        try:
            # A pair has no hits if one of its words has none.
            if any((word,) in results and results[word,].hit_count == 0 for word in query):
                results[query] = WikiSearchResult(0, [])
            else:
                results[query] = wiki.search_articles(" ".join(query))
            report.done[Outcome.WORD_SEARCHED if len(query) == 1 else Outcome.PAIR_SEARCHED] += 1
        except ItemError as error:
            report.skip_item(" ".join(query), error)
    return results


class _SnippetAssigner:
    """Gives a document one of a query's snippets, chosen by its id, so that a concept's documents have all of them."""

    def __init__(self, metadata: IndexMetadata, results: dict[WikiQuery, WikiSearchResult], report: Report) -> None:
        self._metadata = metadata
        self._results = results
        self._report = report
        # `results` is in order of descending frequency.
        self._queries_by_stems = {
            tuple(sorted(metadata.analyzer.stem_words(query))): (frequency_rank, query)
            for frequency_rank, query in enumerate(results)
            if results[query].snippets
        }

    def plan_action(self, document: StoredDocument | None) -> tuple[UpdateAction, Outcome] | None:
        if document is None:
            return None
        terms = extract_text_terms(document.fields, self._metadata.fields.text_and_tags, self._metadata)
        stems = sorted({stem for stem, _ in terms if (stem,) in self._queries_by_stems})
        snippets = []
        for query in self._select_rarest_queries(stems, 2) + self._select_rarest_queries(stems, 1):
            candidates = self._results[query].snippets
            snippet = candidates[hash_document_id(document.document_id) % len(candidates)]
            snippets.append({"query": " ".join(query), "title": snippet.title, "text": snippet.text})
        if snippets == (document.features.snippets or []):
            self._report.done[Outcome.UNCHANGED] += 1
            return None
        features = msgspec.structs.replace(document.features, snippets=snippets)
        features = add_derived_features(document.document_id, {}, features, self._metadata)
        changes = {Feature.SNIPPETS: snippets, Feature.SNIPPET_WORDS: features.snippet_words}
        return UpdateAction(document, features=changes), Outcome.UPDATED

    def _select_rarest_queries(self, stems: list[str], query_length: int) -> list[WikiQuery]:
        ranked_queries = sorted(filter(None, map(self._queries_by_stems.get, combinations(stems, query_length))))
        return [query for _, query in ranked_queries[-SNIPPETS_PER_QUERY_LENGTH:]]


def _serialize_hit_counts(
    api_url: str, article_count: int, page_count: int, results: dict[WikiQuery, WikiSearchResult]
) -> Json:
    hit_counts = {query: result.hit_count for query, result in results.items() if result.hit_count is not None}
    word_counts = {query[0]: count for query, count in hit_counts.items() if len(query) == 1}
    pair_counts = [
        [*query, count] for query, count in hit_counts.items() if len(query) == 2 and word_counts.keys() >= set(query)
    ]
    # MediaWiki counts a page as an article only if it has a link, so a small wiki may have more hits than articles.
    max_hit_count = max(hit_counts.values(), default=0)
    total = article_count if article_count > max_hit_count else max(page_count, max_hit_count)
    return {"source": api_url, "total": total, "words": word_counts, "pairs": pair_counts}
