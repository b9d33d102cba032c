"""An owner's product index, with its own field names, a strict mapping and routing."""

import json

import requests

import es_acg
from tests.support.samples import generate_dataset

MAPPINGS = {
    "dynamic": "strict",
    "_routing": {"required": True},
    "_meta": {"owner": "catalogue team", "notes": []},
    "properties": {
        "product": {
            "properties": {
                "name": {"type": "text", "fields": {"raw": {"type": "keyword"}}},
                "labels": {"type": "keyword"},
            }
        },
        "media": {"properties": {"url": {"type": "keyword"}, "embedding": {"type": "float", "index": False}}},
        "store": {"type": "keyword"},
        "stock": {"type": "long"},
        "extra": {"type": "object", "enabled": False},
    },
}
IMAGE_OPTIONS = {"image_field": "media.url", "text_fields": ["product.name"]}
VECTOR_OPTIONS = {"vector_field": "media.embedding", "text_fields": ["product.name"], "tags_field": "product.labels"}
VECTOR_FLAGS = ["--vector-field", "media.embedding", "--text-field", "product.name", "--tags-field", "product.labels"]
EDGE_CASE_VALUES = {
    "big": [2**64 + 1, -(10**30), 2**63 - 1],
    "floats": [0.1, 1e-320, 1.7976931348623157e308, 19.0, 0.30000000000000004],
    "empty": [{}, [], [[]], "", None, {"inner": {}}, [None]],
    "nothing": None,
    "dotted.key": {"a.b": 1},
    "text": 'ünï \u0000 熊猫 🐼 "12345678901234567890" 2024-01-02T03:04:05Z',
}


def generate_products(count):
    rows, vectors = generate_dataset(count, dimensions=16)
    return {
        row["id"]: {
            "product": {"name": " ".join(row["tags"]), "labels": [row["subject"]] if position % 5 else []},
            "media": {"embedding": [round(value * 64) / 64 for value in vector.tolist()]},
            "store": row["shop"],
            "stock": position,
        }
        for position, (row, vector) in enumerate(zip(rows, vectors, strict=True))
    }


def build_image_documents(**locations):
    return {
        document_id: {"product": {"name": "thing"}, "media": {"url": location}}
        for document_id, location in locations.items()
    }


class ProductIndex:
    def __init__(self, engine, documents=(), mappings=MAPPINGS, **settings):
        self.engine, self.name = engine, engine.create_index_name()
        self.url = f"{engine.url}/{self.name}"
        settings = {"number_of_shards": 1, "number_of_replicas": 0, **settings}
        engine.send_request("PUT", self.name, {"mappings": mappings, "settings": settings})
        self.put_documents(dict(documents))

    def put_documents(self, documents):
        """Index whole documents, as the owner does."""
        actions = (
            ({"index": {"_id": document_id, "routing": source.get("store", "north")}}, source)
            for document_id, source in documents.items()
        )
        if lines := "".join(json.dumps(line) + "\n" for pair in actions for line in pair):
            headers = {"content-type": "application/x-ndjson"}
            response = self.engine.send_request("POST", f"{self.name}/_bulk?refresh=true", data=lines, headers=headers)
            assert not response["errors"], response

    def update_document(self, document_id, fields, routing="north"):
        self.engine.send_request(
            "POST", f"{self.name}/_update/{document_id}?routing={routing}&refresh=true", {"doc": fields}
        )

    def get_hits(self):
        requests.post(f"{self.url}/_refresh", auth=self.engine.auth, timeout=60)
        body = {"size": 10_000, "version": True, "_source": ["*"] if self.engine.kind == "es9" else True}
        return {
            hit["_id"]: hit for hit in self.engine.send_request("POST", f"{self.name}/_search", body)["hits"]["hits"]
        }

    def get_sources(self):
        return {document_id: hit["_source"] for document_id, hit in self.get_hits().items()}

    def get_owner_sources(self):
        return {
            document_id: {key: source[key] for key in source if key != "acg"}
            for document_id, source in self.get_sources().items()
        }

    def get_acg_objects(self):
        return {document_id: source["acg"] for document_id, source in self.get_sources().items() if "acg" in source}

    def get_versions(self):
        return {document_id: hit["_version"] for document_id, hit in self.get_hits().items()}

    def get_mappings(self):
        return self.engine.send_request("GET", f"{self.name}/_mapping")[self.name]["mappings"]

    def attach(self, **options):
        return attach_index(self.url, **options)


def attach_index(target, **options):
    with es_acg.open_index(target) as index:
        return es_acg.attach(index, **options)


def get_report_counts(report):
    return dict(+report.done + report.skipped)


def to_canonical_json(value):
    """Serialize `value` for a comparison that distinguishes 19.0 from 19."""
    return json.dumps(value, sort_keys=True)
