"""The text of an image file, from its name, its directories, its embedded metadata and its sidecar files."""

import logging
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

import regex

from es_acg.document import Document, Json
from es_acg.errors import ItemError, SkipReason
from es_acg.images.metadata import parse_xmp, read_metadata
from es_acg.sources.files import format_path
from es_acg.sources.validation import FEATURES_COLUMN, MAX_ROW_BYTES, InvalidRow, build_document, parse_json

# In order of increasing precedence.
SIDECAR_SUFFIXES = (".xmp", ".txt", ".supplemental-metadata.json", ".json")
MAX_SIDECAR_BYTES = MAX_ROW_BYTES // 2

_SIDECAR_KEY_ALIASES = {"description": "caption", "keywords": "tags"}
_IGNORED_SIDECAR_KEYS = ("image", FEATURES_COLUMN)

# The parts of a name that a camera or a program generated.
_GENERATED_NAME = regex.compile(
    r"""(?<![\p{L}\p{N}])(?:
        [0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}                          # a UUID
        | (?=[a-f]*\d)[0-9a-f]{16,}(?:_[a-z]\b)?                             # a hash
        | \d{6,}_[0-9a-f]{10}(?:_[a-z])?                                     # Flickr
        | dcim | camera[ ](?:roll|uploads)                                   # camera directories
        | \d{3}(?:canon|apple|_pana|olymp|msdcf|nikon|nc[dz]_?\w{1,2}|gopro|media|_fuji|photo|andro|eos\w\w)
        | (?: (?:mv|c|fb_)?img(?:_e|p)? | mg | dsc[a-z]? | pxl | dji | gopr | pict? | imag | (?-i:SAM) | sdc | pano
            | burst | p(?=[\da-c]\d{6}) | g(?=\d{7}) | wp | mvi | vid | scan | (?:whatsapp[ ])?(?:image|photo) | signal
            | screen[ ]?shot | untitled
          ) [-_ ]* \d (?:[-_. ]*(?:\d|at(?=[ ])|wa(?=\d)|\(\d+\)))*+         # a prefix, then a counter or a time
          (?:[-_. ]*(?:[ap]m|hdr|mp|night|portrait|edited|copy)$)?
        | (?:19|20)\d{6}[-_]\d{6,9}                                          # 20240131_120000
        | ^(?:img|image|photo|untitled|unnamed|download)$
        | \d{2,5}x\d{2,5}(?:-scaled)?$                                       # a size that a web site added
    )(?![\p{L}\p{N}])""",
    regex.IGNORECASE | regex.VERBOSE,
)
# A copy counter, punctuation, a camel case boundary, or the boundary between a word and a number.
_WORD_BOUNDARY = regex.compile(
    r"\(\d+\)|[\s_+.~-]+|(?<=\p{Ll}{2})(?=\p{Lu})|(?<=\p{Lu})(?=\p{Lu}\p{Ll}{2})|(?<=\p{L}{3})(?=\d)|(?<=\d)(?=\p{L}{3})"
)
_LETTER_OR_EMOJI = regex.compile(r"\p{L}|\p{Emoji_Presentation}")
_LEADING_YEAR = regex.compile(r"^(?:19|20)\d\d\b")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageEntry:
    """An image file in a directory tree.

    Attributes:
        relative_path: Its path from the root of the tree, with forward slashes.
        sidecar_names: The names of all sidecar files in its directory, by lowercase name.
    """

    relative_path: str
    sidecar_names: Mapping[str, str]


def build_image_document(entry: ImageEntry, root: Path) -> Document | InvalidRow:
    """Build the document for `entry`, whose path is relative to `root`.

    Sidecar fields override embedded metadata, which overrides the file name. Overridden text moves to `text`.
    """
    path = root / entry.relative_path
    name = format_path(entry.relative_path)
    fields: Json = {"title": extract_name_words(path.stem)}
    tags: list[str] = []
    texts = [fields["title"]]
    for metadata in (read_metadata(path), *_read_sidecars(path, entry.sidecar_names)):
        if metadata.get("title") in (path.name, path.stem):  # Photo managers export the file name as a default title.
            del metadata["title"]
        tags += metadata.pop("tags", [])
        texts += [metadata.get(key, "") for key in ("text", "title", "caption", "alt")]
        fields |= metadata
    texts += [extract_name_words(directory, is_directory=True) for directory in entry.relative_path.split("/")[:-1]]
    redundant_texts = ("", fields.get("title"), fields.get("caption"), fields.get("alt"))
    other_text = "\n".join(text for text in dict.fromkeys(texts) if text not in redundant_texts)
    row = {"image": name, **fields, "tags": list(dict.fromkeys(tags)), "text": other_text}
    try:
        return replace(build_document(row, root, name), location=str(path))
    except ItemError as error:
        return InvalidRow(name, error)


def extract_name_words(name: str, *, is_directory: bool = False) -> str:
    """Return the words of a file or directory `name`: `redPanda_zoo-2019` gives `red Panda zoo 2019`.

    A generated name such as `IMG_4032` gives an empty string. With `is_directory`, a date gives its year.
    """
    decoded_name = unicodedata.normalize("NFC", unquote(name.encode(errors="replace").decode()))
    words = " ".join(_WORD_BOUNDARY.sub(" ", _GENERATED_NAME.sub(" ", decoded_name)).split())
    if _LETTER_OR_EMOJI.search(words):
        return words
    year = _LEADING_YEAR.match(words)
    return year[0] if is_directory and year else ""


def _read_sidecars(image_path: Path, sidecar_names: Mapping[str, str]) -> Iterator[Json]:
    """Yield the fields of each sidecar of `image_path`. Names match case-insensitively, and an exact match wins."""
    for suffix in SIDECAR_SUFFIXES:
        for stem in (image_path.stem, image_path.name):
            listed_name = sidecar_names.get((stem + suffix).lower())
            if not listed_name:
                continue
            path = image_path.with_name(stem + suffix)
            if listed_name != path.name and not path.exists():
                path = image_path.with_name(listed_name)
            try:
                yield _read_sidecar(path)
            except (ItemError, OSError, UnicodeDecodeError) as error:
                cause = "not UTF-8 text" if isinstance(error, UnicodeDecodeError) else error
                logger.warning("Ignored sidecar %s: %s", format_path(path), cause)


def _read_sidecar(path: Path) -> Json:
    if not path.is_file():
        return {}
    if path.stat().st_size > MAX_SIDECAR_BYTES:
        raise ItemError(SkipReason.FILE_TOO_LARGE, f"over {MAX_SIDECAR_BYTES // 10**6} MB")
    suffix = path.suffix.lower()
    if suffix == ".xmp":
        return parse_xmp(path.read_bytes())
    text = path.read_text(encoding="utf-8-sig").strip()
    if not text:
        return {}
    if suffix == ".txt":
        return {"caption": text}
    row = parse_json(text)
    if isinstance(row, list) and len(row) == 1:  # The output of `exiftool -json`.
        row = row[0]
    if isinstance(row, dict):
        lowercase_keys = {key.lower() for key in row}
        aliases = {alias: column for alias, column in _SIDECAR_KEY_ALIASES.items() if column not in lowercase_keys}
        row = {aliases.get(key.lower(), key): row[key] for key in row if key.lower() not in _IGNORED_SIDECAR_KEYS}
    fields = build_document(row, path.parent, path.name).fields
    return {key: value for key, value in fields.items() if key not in _IGNORED_SIDECAR_KEYS}
