"""Better image search on Elasticsearch. Each name is imported on first use."""

lazy from es_acg.api import open_index
lazy from es_acg.document import Document
lazy from es_acg.errors import EsAcgError
lazy from es_acg.jobs.annotate.job import annotate
lazy from es_acg.jobs.annotate.tagger import Tagger
lazy from es_acg.jobs.attach.job import attach
lazy from es_acg.jobs.crawl.job import crawl
lazy from es_acg.jobs.delete import delete
lazy from es_acg.jobs.export import export
lazy from es_acg.jobs.status import get_status
lazy from es_acg.jobs.upgrade import upgrade
lazy from es_acg.search.reranker import Page, Reranker, rerank
lazy from es_acg.sources.reader import read_documents

__all__ = [
    "Document", "EsAcgError", "Page", "Reranker", "Tagger", "annotate", "attach", "crawl", "delete", "export",
    "get_status", "open_index", "read_documents", "rerank", "upgrade",
]  # fmt: skip
