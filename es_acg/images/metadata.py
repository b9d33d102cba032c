"""The titles, captions and keywords that an image file stores as XMP, IPTC, EXIF or PNG text."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from defusedxml import ElementTree
from PIL import Image, ImageFile, IptcImagePlugin, PngImagePlugin
from PIL.ExifTags import Base

from es_acg.errors import ItemError, SkipReason, format_exception
from es_acg.images.formats import open_image
from es_acg.images.loader import MAX_FILE_BYTES

# One metadata block's `tags`, and its candidates for `title`, `caption` and `alt` in order of preference.
type _MetadataBlock = dict[str, list[str]]

_RDF_NAMESPACE = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}"
_LANGUAGE_ATTRIBUTE = "{http://www.w3.org/XML/1998/namespace}lang"
_XMP_PROPERTIES = [
    ("title", "{http://purl.org/dc/elements/1.1/}title"),
    ("title", "{http://ns.adobe.com/photoshop/1.0/}Headline"),
    ("caption", "{http://purl.org/dc/elements/1.1/}description"),
    ("alt", "{http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/}AltTextAccessibility"),
    ("tags", "{http://purl.org/dc/elements/1.1/}subject"),
]
_IPTC_DATASETS = {"title": [(2, 5), (2, 105)], "caption": [(2, 120)], "tags": [(2, 25)]}
# Text that cameras and editors write by default, and that does not describe the image.
_BOILERPLATE = re.compile(
    r"""[\W_]* | default | untitled | exif_jpeg\w* | image | camera | picture | jpeg | raw | sdr | hdr | dav | mde | cof
    | (?-i:[A-Z\d -]{0,40}DIGITAL[ ](?:STILL[ ])?CAMERA) | (?:kodak[ ])?digital[ ](?:still[ ])?camera
    | sony[ ]dsc | samsung(?:[ ]csc|[ ]camera[ ]pictures)?
    | <.*(?:samsung|digimax|kenox).*> | dcim[\\/].* | (?:img|dsc[a-z]?|dji)[-_ ]?\d+(?:\.\w+)?
    | (?:created|processed|made|edited)[ ](?:with|by)[ ](?:the[ ])?(?:gimp|vsco|picasa|snapseed).*
    | lead[ ]technologies.* | my[ ]beautiful[ ]picture | imagej=.* | \{".*\} | <\?xml.*""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)


def read_metadata(path: Path, max_bytes: float = MAX_FILE_BYTES) -> dict[str, Any]:
    """Return those of `title`, `caption`, `alt` and `tags` that the file at `path` has, without decoding its pixels.

    A file that is corrupt or larger than `max_bytes` has no fields. An unreadable image is reported when it is decoded.
    """
    blocks: list[_MetadataBlock] = []
    camera_names: set[str] = set()
    with suppress(OSError, ItemError):
        if path.stat().st_size > max_bytes:
            return {}
        with path.open("rb") as stream, open_image(stream) as image:
            if image.format == "PNG":
                with suppress(Exception):
                    image.info.update(_read_png_chunks(stream))
            for read_block in (_read_xmp_block, _read_iptc_block, _read_exif_block, _read_png_block):
                with suppress(Exception):  # A corrupt block does not affect the others.
                    blocks.append(read_block(image))
            exif = Image.Image.getexif(image)
            make, model = (_decode_text(exif.get(tag, "")).lower() for tag in (Base.Make, Base.Model))
            camera_names = {make, model, f"{make} {model}"}
    return _merge_blocks(blocks, camera_names)


def parse_xmp(packet: bytes) -> dict[str, Any]:
    """Return the same fields as `read_metadata` from the XMP `packet` of a sidecar file.

    Raises:
        ItemError: `packet` is not valid XMP.
    """
    try:
        return _merge_blocks([_parse_xmp_block(packet)], set())
    except (ValueError, SyntaxError, LookupError) as error:
        raise ItemError(SkipReason.INVALID_XMP, format_exception(error)) from None


def _merge_blocks(blocks: list[_MetadataBlock], camera_names: set[str]) -> dict[str, Any]:
    """Return all tags, and for each other field the first text that is neither boilerplate nor in `camera_names`."""
    fields: dict[str, Any] = {}
    for field in ("title", "caption", "alt"):
        for block in blocks:
            for text in block.get(field, []):
                if field not in fields and text.lower() not in camera_names and not _BOILERPLATE.fullmatch(text):
                    fields[field] = text
    tags = [tag for block in blocks for tag in block.get("tags", []) if tag]
    if tags:
        fields["tags"] = list(dict.fromkeys(tags))
    return fields


def _read_xmp_block(image: ImageFile.ImageFile) -> _MetadataBlock:
    packet = image.info.get("xmp")
    return _parse_xmp_block(packet) if packet else {}


def _parse_xmp_block(packet: bytes) -> _MetadataBlock:
    root = ElementTree.fromstring(packet.strip(b"\0 \r\n"))
    descriptions = [description for rdf in root.iter(_RDF_NAMESPACE + "RDF") for description in rdf]
    block: _MetadataBlock = {}
    for field, property_name in _XMP_PROPERTIES:
        texts = block.setdefault(field, [])
        for description in descriptions:
            texts.append(description.get(property_name, "").strip())
            for element in description.findall(property_name):
                items = list(element.iter(_RDF_NAMESPACE + "li")) or [element]
                items.sort(key=lambda item: item.get(_LANGUAGE_ATTRIBUTE) != "x-default")
                texts += [(item.text or "").strip() for item in items]
    return block


def _read_iptc_block(image: ImageFile.ImageFile) -> _MetadataBlock:
    records = IptcImagePlugin.getiptcinfo(image) or {}

    def get_texts(dataset: tuple[int, int]) -> list[str]:
        record = records.get(dataset)
        values = record if isinstance(record, list) else [record]
        return [_decode_text(value) for value in values if value]

    return {
        field: [text for dataset in datasets for text in get_texts(dataset)]
        for field, datasets in _IPTC_DATASETS.items()
    }


def _read_exif_block(image: ImageFile.ImageFile) -> _MetadataBlock:
    exif = Image.Image.getexif(image)  # The PNG class overrides this method with one that decodes the pixels.

    def get_windows_text(tag: int) -> str:
        return bytes(exif.get(tag, b"")).decode("utf-16-le", "replace").partition("\0")[0].strip()

    description = _decode_text(exif.get(Base.ImageDescription, ""))
    return {
        "title": [get_windows_text(Base.XPTitle)],
        "caption": [get_windows_text(Base.XPComment), description, get_windows_text(Base.XPSubject)],
        "tags": [tag.strip() for tag in get_windows_text(Base.XPKeywords).split(";")],
    }


def _read_png_block(image: ImageFile.ImageFile) -> _MetadataBlock:
    return {"title": [image.info.get("Title", "").strip()], "caption": [image.info.get("Description", "").strip()]}


def _read_png_chunks(stream: IO[bytes]) -> dict[Any, Any]:
    """Read the text and EXIF chunks. They may follow the pixels, where Pillow reaches them only by decoding."""
    stream.seek(8)
    png_stream = PngImagePlugin.PngStream(stream)
    while True:
        chunk_type, offset, length = png_stream.read()
        if chunk_type == b"IEND":
            return png_stream.im_info
        if chunk_type in (b"tEXt", b"zTXt", b"iTXt", b"eXIf"):
            png_stream.call(chunk_type, offset, length)
        stream.seek(offset + length + 4, os.SEEK_SET)


def _decode_text(value: str | bytes) -> str:
    """Decode EXIF or IPTC text. Current programs write UTF-8 and older ones Latin-1, mostly without declaring it."""
    if isinstance(value, str):
        value = value.encode("latin-1")
    data = value.partition(b"\0")[0].strip()
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")
