"""Mappings and settings: those that es-acg gives a new index, and what an existing index's mean for a writer."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from urllib.parse import quote

from es_acg.document import Json
from es_acg.errors import IndexMismatchError
from es_acg.storage.engine.client import BATCH_RETRY_DELAYS_SECONDS
from es_acg.storage.metadata import IndexMetadata, VectorIndex
from es_acg.utils.serialization import decode_json
lazy from es_acg.storage.engine.transport import EngineConnection

_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
# OpenSearch sets this bit in its version ids, to tell them from those of Elasticsearch.
_OPENSEARCH_VERSION_BIT = 1 << 27
_WRITE_BLOCKS = ("index.blocks.write", "index.blocks.read_only", "index.blocks.read_only_allow_delete")


def load_mapping_file(name: str) -> Json:
    """Return the content of `mappings/NAME.json`, for `name`."""
    content: Json = decode_json(files("es_acg.mappings").joinpath(f"{name}.json").read_bytes())
    return content


def build_index_body(metadata: IndexMetadata, settings: Json) -> Json:
    """Return the body of the request that creates an index with `metadata` and additional `settings`."""
    analysis = load_mapping_file("analysis")
    analysis["filter"]["acg_stop"] = {"type": "stop", "stopwords": sorted(metadata.analyzer.stop_words) or "_none_"}
    for stemmer_name in metadata.analyzer.stemmer_names:
        analysis["filter"][f"acg_{stemmer_name}"] = {"type": "snowball", "language": stemmer_name.title()}
        for analyzer in analysis["analyzer"].values():
            analyzer["filter"].append(f"acg_{stemmer_name}")
    mappings = load_mapping_file("images")
    mappings["properties"]["acg"] = load_mapping_file("acg")
    mappings["_meta"] = {"acg": metadata.to_json()}
    return {"settings": {"analysis": analysis, **settings}, "mappings": mappings}


@dataclass(frozen=True)
class IndexDefinition:
    """The definition of one concrete index.

    Attributes:
        name: The index's own name, not an alias.
        mappings: Its mappings.
        settings: Its settings, with flat keys such as `index.blocks.write`. Every value is a string.
        data_stream: The data stream that it backs, if any.
    """

    name: str
    mappings: Json
    settings: Json
    data_stream: str | None

    @property
    def path(self) -> str:
        """The index's URL path."""
        return f"/{quote(self.name, safe='')}"

    @property
    def meta(self) -> Json:
        """The `_meta` object of the mappings."""
        meta: Json = self.mappings.get("_meta", {})
        return meta

    @property
    def is_managed(self) -> bool:
        """Whether es-acg created the index."""
        return "acg" in self.meta and not self.meta["acg"].get("attached")

    @property
    def is_prepared(self) -> bool:
        """Whether the index has the metadata and the mapping of the features."""
        return "acg" in self.meta and "acg.vector" in self.fields

    @property
    def fields(self) -> dict[str, Json]:
        """The mapping of each field and object, by dotted path."""
        return dict(_flatten_properties(self.mappings, ""))

    @property
    def supported_vector_index(self) -> VectorIndex:
        """The best vector search that the settings allow. Asking the engine its version needs a cluster privilege."""
        if not int(self.settings.get("index.version.created", 0)) & _OPENSEARCH_VERSION_BIT:
            return VectorIndex.ELASTICSEARCH_HNSW
        return VectorIndex.OPENSEARCH_HNSW if self.settings.get("index.knn") == "true" else VectorIndex.OPENSEARCH_EXACT

    @property
    def has_final_pipeline(self) -> bool:
        """Whether every index operation runs through an ingest pipeline that a request cannot disable."""
        return bool(self.settings.get("index.final_pipeline", "_none") != "_none")

    @property
    def write_block(self) -> str | None:
        """The name of a setting that blocks writes, if one is on."""
        return next((block for block in _WRITE_BLOCKS if self.settings.get(block) == "true"), None)

    @property
    def refresh_interval_seconds(self) -> float:
        """The interval of automatic refreshes. It is infinite if they are disabled."""
        match = re.fullmatch(r"(\d+)(ms|[smhd])", self.settings.get("index.refresh_interval", "1s"))
        return int(match[1]) * _SECONDS_PER_UNIT[match[2]] if match else float("inf")

    def validate_updatable(self) -> None:
        """Raise `IndexMismatchError` unless documents can be updated. An update rebuilds one from its `_source`."""
        if self.data_stream:
            raise IndexMismatchError(
                f"{self.data_stream} is a data stream, whose documents must not be updated. "
                "Copy them to a regular index."
            )
        if defect := self._find_source_defect():
            raise IndexMismatchError(
                f"{self.name} {defect}, so an update would lose data. Reindex into an index that keeps all of _source."
            )

    def _find_source_defect(self) -> str | None:
        source = self.mappings.get("_source", {})
        default_mode = "synthetic" if self.settings.get("index.mode") in ("logsdb", "time_series") else "stored"
        mode = (source.get("mode") or self.settings.get("index.mapping.source.mode", default_mode)).lower()
        if source.get("enabled") is False or mode == "disabled":
            return "has _source disabled"
        if source.get("excludes"):
            return f"excludes {', '.join(source['excludes'])} from _source"
        if source.get("includes") and "*" not in source["includes"]:
            return f"keeps only {', '.join(source['includes'])} in _source"
        if self.settings.get("index.derived_source.enabled") == "true":
            return "has a derived _source"
        return None if mode == "stored" else f"has a {mode} _source"


def load_index_definitions(
    connection: EngineConnection, path: str, retry_delays: Sequence[float] = BATCH_RETRY_DELAYS_SECONDS
) -> dict[str, IndexDefinition]:
    """Read the definition of every index behind the URL `path`, by name, through `connection` with `retry_delays`."""
    response = connection.send_request("GET", path, retry_delays=retry_delays, flat_settings="true")
    return {
        name: IndexDefinition(name, body["mappings"], body["settings"], body.get("data_stream"))
        for name, body in sorted(response.items())
    }


def _flatten_properties(parent: Json, prefix: str) -> Iterator[tuple[str, Json]]:
    for name, mapping in parent.get("properties", {}).items():
        yield prefix + name, mapping
        yield from _flatten_properties(mapping, f"{prefix}{name}.")
