"""Merges the text of the pages that reference an image into the fields of its document.

The feature `pages` has one entry for each reference. A value or line that no entry accounts for is the user's own, and
is kept. The feature `user_value_hashes` identifies the user's values and lines that a page has too.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from es_acg.document import TEXT_FIELDS, Json
from es_acg.net.urls import get_authority, get_host
from es_acg.storage.base import StoredDocument
from es_acg.storage.features import DocumentFeatures
from es_acg.utils.serialization import compute_digest

MAX_PAGES_PER_DOCUMENT = 20

# Each single-valued field of a document, and the key of a page entry that it is copied from.
_PAGE_ENTRY_KEYS = {"image": "image", "page_url": "url", "licence": "licence"}


def get_page_entries(document: StoredDocument | None) -> list[Json]:
    """Return the page entries of `document`, which is None if it does not exist."""
    return (document and document.features.pages) or []


def merge_pages(document: StoredDocument | None, page_entries: Iterable[Json]) -> tuple[Json, DocumentFeatures] | None:
    """Replace the page entries of `document`, which is None if it is new, with `page_entries`.

    Returns:
        The new fields and features, whose derived features are not updated. None if no source of the image remains.
    """
    fields = dict(document.fields) if document else {}
    features = document.features if document else DocumentFeatures()
    old_entries = get_page_entries(document)
    new_entries = _select_entries(page_entries)
    old_hashes = set(features.user_value_hashes or ())
    new_hashes = []

    old_values = _extract_single_values(old_entries)
    for name, new_value in _extract_single_values(new_entries).items():
        value = fields.get(name)
        if not value or (value == old_values[name] and compute_digest([name, value]) not in old_hashes):
            _set_field(fields, name, new_value)
        elif value == new_value:
            new_hashes.append(compute_digest([name, value]))

    for name in TEXT_FIELDS:
        text = fields.get(name) or ""
        if isinstance(text, str):
            old_lines = _extract_lines(old_entries, name)
            new_lines = _extract_lines(new_entries, name)
            lines = text.split("\n") if text else []
            user_lines = [line for line in lines if line not in old_lines or compute_digest([name, line]) in old_hashes]
            _set_field(fields, name, "\n".join(user_lines + [line for line in new_lines if line not in user_lines]))
            new_hashes += [compute_digest([name, line]) for line in user_lines if line in new_lines]

    if not new_entries and not fields.get("image") and (old_entries or not document):
        return None
    sites = features.sites
    if old_entries or new_entries:
        sites = sorted({name for entry in new_entries for name in _get_site_names(entry)}) or None
    return fields, replace(features, sites=sites, pages=new_entries or None, user_value_hashes=new_hashes or None)


def remove_site_pages(document: StoredDocument, host: str) -> tuple[Json, DocumentFeatures] | None:
    """Return what `merge_pages` does for `document` without the pages of `host`, which may have a port."""
    entries = [entry for entry in get_page_entries(document) if host.lower() not in _get_site_names(entry)]
    return merge_pages(document, entries)


def _select_entries(entries: Iterable[Json]) -> list[Json]:
    """Return the best `MAX_PAGES_PER_DOCUMENT` of `entries`, in an order that does not depend on the crawl's."""
    ranked_entries = sorted(entries, key=lambda entry: (not entry.get("caption"), not entry.get("alt"), entry["url"]))
    host_counts: Counter[str] = Counter()
    sort_keys = []  # Round-robin: every host's first entry precedes any host's second.
    for rank, entry in enumerate(ranked_entries):
        host = get_host(entry["url"])
        host_counts[host] += 1
        sort_keys.append((host_counts[host], rank))
    return [ranked_entries[rank] for _, rank in sorted(sort_keys)[:MAX_PAGES_PER_DOCUMENT]]


def _get_site_names(entry: Json) -> tuple[str, str]:
    return get_host(entry["url"]), get_authority(entry["url"])


def _extract_single_values(entries: list[Json]) -> Json:
    """Return `site`, and each single-valued field from the first of `entries` that has it."""
    values = {
        name: next((entry[key] for entry in entries if entry.get(key)), None) for name, key in _PAGE_ENTRY_KEYS.items()
    }
    hosts = sorted({get_host(entry["url"]) for entry in entries})
    return {**values, "site": hosts[0] if len(hosts) == 1 else hosts}


def _extract_lines(entries: list[Json], name: str) -> dict[str, None]:
    """Return the non-empty lines of the field `name` in `entries`, as an ordered set."""
    return dict.fromkeys(line for entry in entries for line in entry.get(name, "").split("\n") if line)


def _set_field(fields: Json, name: str, value: Any) -> None:
    """Set the field `name`, or remove it if `value` is empty. A field that is already empty stays as it is."""
    if value:
        fields[name] = value
    elif fields.get(name):
        del fields[name]
