import struct

import pillow_heif
import pytest
from PIL import Image, ImageFile, PngImagePlugin
from PIL.ExifTags import Base

from es_acg.errors import ItemError, SkipReason
from es_acg.images.metadata import parse_xmp, read_metadata

IMAGE = Image.new("RGB", (32, 32), "teal")
XMP = """<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/">
<dc:title><rdf:Alt><rdf:li xml:lang="de">Hafen</rdf:li>
<rdf:li xml:lang="x-default">Harbour</rdf:li></rdf:Alt></dc:title>
<dc:description><rdf:Alt><rdf:li xml:lang="x-default">Boats &amp; 熊猫</rdf:li></rdf:Alt></dc:description>
<dc:subject><rdf:Bag><rdf:li>boat</rdf:li><rdf:li>Paris, France</rdf:li></rdf:Bag></dc:subject>
</rdf:Description></rdf:RDF></x:xmpmeta><?xpacket end="w"?>""".encode()
XMP_FIELDS = {"title": "Harbour", "caption": "Boats & 熊猫", "tags": ["boat", "Paris, France"]}


def build_exif(**tags):
    block = Image.Exif()
    block.update({Base[name]: value for name, value in tags.items()})
    return block.tobytes()


def build_iptc(*datasets):
    return b"".join(struct.pack(">BBBH", 0x1C, 2, dataset, len(text)) + text for dataset, text in datasets)


def build_photoshop_segment(records):
    body = b"Photoshop 3.0\08BIM\x04\x04\0\0" + struct.pack(">I", len(records)) + records
    return b"\xff\xed" + struct.pack(">H", len(body) + 2) + body


def build_png_text(**texts):
    info = PngImagePlugin.PngInfo()
    for key, text in texts.items():
        info.add_itxt(key, text)
    return info


@pytest.fixture
def read_saved_metadata(tmp_path, monkeypatch):
    """A function that saves an image and returns its metadata. It fails the test if the pixels are decoded."""

    def save_and_read_metadata(suffix, modify_bytes=bytes, **options):
        path = tmp_path / f"image.{suffix}"
        decode_calls = []
        image = pillow_heif.from_pillow(IMAGE) if suffix == "heic" else IMAGE.copy()
        image.save(path, **options)
        path.write_bytes(modify_bytes(path.read_bytes()))
        with monkeypatch.context() as patch:
            patch.setattr(Image.core, "new", lambda *arguments: decode_calls.append(arguments))
            patch.setattr(ImageFile.ImageFile, "load", decode_calls.append)
            fields = read_metadata(path)
        assert not decode_calls
        return fields

    return save_and_read_metadata


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        *[(suffix, {"xmp": XMP}) for suffix in ("jpg", "webp", "avif", "heic")],
        ("tif", {"tiffinfo": {700: XMP}}),
        ("png", {"pnginfo": build_png_text(**{"XML:com.adobe.xmp": XMP.decode()})}),
    ],
)
def test_read_metadata_with_xmp_returns_fields(read_saved_metadata, suffix, options):
    assert read_saved_metadata(suffix, **options) == XMP_FIELDS


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif", "heic", "tif"])
def test_read_metadata_with_camera_and_windows_exif_returns_fields(read_saved_metadata, suffix):
    caption = "A bar" if suffix == "tif" else "Café at night"  # Pillow writes only ASCII into a TIFF.
    block = build_exif(
        ImageDescription=caption.encode(),
        XPTitle="熊猫\0".encode("utf-16-le"),
        XPKeywords="zoo; red panda\0".encode("utf-16-le"),
    )
    assert read_saved_metadata(suffix, exif=block) == {
        "title": "熊猫",
        "caption": caption,
        "tags": ["zoo", "red panda"],
    }


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_read_metadata_with_iptc_returns_fields(read_saved_metadata, encoding):
    records = build_iptc((5, b"Market"), (120, "Crème brûlée".encode(encoding)), (25, b"food"), (25, b"dessert"))
    expected = {"title": "Market", "caption": "Crème brûlée", "tags": ["food", "dessert"]}
    assert read_saved_metadata("jpg", extra=build_photoshop_segment(records)) == expected
    assert read_saved_metadata("tif", tiffinfo={33723: records}) == expected


def test_read_metadata_with_several_blocks_prefers_xmp_and_merges_tags(read_saved_metadata):
    iptc_segment = build_photoshop_segment(build_iptc((5, b"Old title"), (25, b"boat"), (25, b"sea")))
    fields = read_saved_metadata("jpg", xmp=XMP, extra=iptc_segment, exif=build_exif(ImageDescription="Old caption"))
    assert fields == XMP_FIELDS | {"tags": ["boat", "Paris, France", "sea"]}


def test_read_metadata_with_png_text_after_pixels_returns_fields(read_saved_metadata):
    def move_text_chunks_to_end(data):
        start, end = data.index(b"iTXt") - 4, data.index(b"IDAT") - 4
        return data[:start] + data[end:-12] + data[start:end] + data[-12:]

    text = build_png_text(Title="Map", Description="Of Zürich")
    assert read_saved_metadata("png", move_text_chunks_to_end, pnginfo=text) == {"title": "Map", "caption": "Of Zürich"}


@pytest.mark.parametrize(
    "text",
    [
        "OLYMPUS DIGITAL CAMERA         ",
        "SONY DSC",
        " " * 31,
        "default",
        "DCIM\\100GOPRO\\GOPR0042.JPG",
        "<Digimax S500 / Kenox S500>",
        "Created with GIMP",
        "Acme Z9",
    ],
)
def test_read_metadata_ignores_camera_boilerplate(read_saved_metadata, text):
    assert read_saved_metadata("jpg", exif=build_exif(ImageDescription=text, Make="ACME", Model="Z9")) == {}


@pytest.mark.parametrize("text", ["A boy with a digital camera", "Black digital camera", "Sony Center, Berlin"])
def test_read_metadata_keeps_caption_that_mentions_camera(read_saved_metadata, text):
    assert read_saved_metadata("jpg", exif=build_exif(ImageDescription=text)) == {"caption": text}


def test_read_metadata_with_corrupt_block_reads_other_blocks(read_saved_metadata):
    assert read_saved_metadata("jpg", xmp=XMP[:300], exif=build_exif(ImageDescription="A dog")) == {"caption": "A dog"}
    assert read_saved_metadata("jpg", xmp=XMP, exif=b"Exif\0\0nonsense") == XMP_FIELDS


def test_read_metadata_without_metadata_returns_no_fields(read_saved_metadata, tmp_path):
    for suffix in ("png", "gif", "bmp"):
        assert read_saved_metadata(suffix) == {}
    assert read_saved_metadata("jpg", lambda data: data[:30]) == {}
    assert read_metadata(tmp_path / "missing.jpg") == {}


def test_read_metadata_of_file_over_max_bytes_returns_no_fields(tmp_path):
    path = tmp_path / "image.jpg"
    IMAGE.save(path, xmp=XMP)
    assert read_metadata(path, max_bytes=path.stat().st_size) == XMP_FIELDS
    assert read_metadata(path, max_bytes=path.stat().st_size - 1) == {}


def test_parse_xmp_with_xml_entities_raises_item_error():
    with pytest.raises(ItemError, check=lambda error: error.reason == SkipReason.INVALID_XMP):
        parse_xmp(b'<!DOCTYPE x [<!ENTITY a "aaaa">]><x>&a;</x>')
