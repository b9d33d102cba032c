import errno
import os
from pathlib import Path

import pytest
from PIL import Image

from es_acg.errors import InvalidInputError, SkipReason
from es_acg.sources.reader import read_documents
from es_acg.sources.validation import InvalidRow


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


def create_files(root, *relative_paths, content=b""):
    for relative_path in relative_paths:
        path = root / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


def list_image_paths(root):
    return [document.fields["image"] for document in read_documents(root)]


def read_single_document(source):
    (document,) = read_documents(source)
    return document.fields


def test_directory_reader_returns_images_in_order_without_hidden_files(root, caplog):
    create_files(root, "b.JPG", "a/z.png", "a/b/c.heic", "c.webp", "notes.txt", "raw.CR2", "jpg")
    create_files(root, ".x.jpg", "a/._z.png", ".git/x.png")
    create_files(root, "Thumbnails/b.jpg", "a/@eaDir/z.png/t.jpg", "__MACOSX/b.jpg")
    source = read_documents(root)
    assert list_image_paths(root) == ["a/b/c.heic", "a/z.png", "b.JPG", "c.webp"]
    assert (source.count_rows(), source.origin) == (4, str(root))
    assert next(iter(source)).location == str(root / "a/b/c.heic")
    assert "1 .cr2" in caplog.text


def test_directory_reader_extracts_text_from_file_and_directory_names(root):
    create_files(root, "2019/Holiday_in_Rome/DCIM/100CANON/IMG_4032.jpg", "zoo/red-panda.png")
    assert [document.fields for document in read_documents(root)] == [
        {"image": "2019/Holiday_in_Rome/DCIM/100CANON/IMG_4032.jpg", "text": "2019\nHoliday in Rome"},
        {"image": "zoo/red-panda.png", "title": "red panda", "text": "zoo"},
    ]


@pytest.mark.parametrize("sidecar_name", ["0.txt", "0.jpg.txt", "0.TXT"])
def test_directory_reader_with_text_sidecar_sets_caption(root, sidecar_name):
    create_files(root, "0.jpg")
    create_files(root, sidecar_name, content="\ufeffA café\r\nat night\r\n")
    expected = {"image": "0.jpg", "caption": "A café\nat night"}
    assert read_single_document(root) == expected
    assert read_single_document(root / "0.jpg") == expected


def test_directory_reader_with_sidecars_moves_overridden_metadata_to_text(root):
    exif = Image.Exif()
    exif.update({270: "Embedded caption", 40091: "Embedded".encode("utf-16-le"), 40094: "sea".encode("utf-16-le")})
    root.mkdir()
    Image.new("RGB", (8, 8)).save(root / "old_boat.jpg", exif=exif)
    create_files(root, "old_boat.txt", content="Sidecar caption")
    sidecar = '{"Title": "Sidecar", "keywords": "boat, sea", "image": "x", "id": 5, "year": 1}'
    create_files(root, "old_boat.json", content=sidecar)
    assert read_single_document(root) == {
        "id": "5",
        "image": "old_boat.jpg",
        "title": "Sidecar",
        "caption": "Sidecar caption",
        "text": "old boat\nEmbedded\nEmbedded caption",
        "tags": ["sea", "boat"],
        "year": 1,
    }


def test_directory_reader_with_photo_manager_sidecars_reads_caption_and_tags(root):
    namespaces = 'xmlns="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns:d="http://purl.org/dc/elements/1.1/"'
    create_files(root, "IMG_1.jpg")
    create_files(root, "IMG_1.jpg.json", content='{"title": "IMG_1.jpg", "description": "A dog"}')
    create_files(root, "IMG_1.xmp", content=f'<RDF {namespaces}><Description d:subject="pet"/></RDF>')
    assert read_single_document(root) == {"image": "IMG_1.jpg", "caption": "A dog", "tags": ["pet"]}


@pytest.mark.parametrize(
    ("sidecar_name", "content", "cause"),
    [("a.txt", b"caf\xe9", "not UTF-8"), ("a.json", b"{", "not valid JSON"), ("a.json", b"[1, 2]", "not an object")],
)
def test_directory_reader_with_invalid_sidecar_logs_it_and_keeps_image(root, caplog, sidecar_name, content, cause):
    create_files(root, "a.jpg")
    create_files(root, sidecar_name, content=content)
    assert read_single_document(root) == {"image": "a.jpg", "title": "a"}
    assert sidecar_name in caplog.text
    assert cause in caplog.text


def test_directory_reader_with_symlink_cycles_visits_each_directory_once(root, tmp_path):
    create_files(tmp_path, "root/real/a.jpg", "outside/b.jpg", "sibling/c.jpg")
    link_targets = {
        "alias": "real",
        "real/loop": "..",
        "parent": "..",
        "external": "../outside",
        "external2": "../outside",
        "../outside/self": ".",
        "../outside/root": "../root",
    }
    for link_path, target in link_targets.items():
        (root / link_path).symlink_to(target)
    assert list_image_paths(root) == ["external/b.jpg", "real/a.jpg"]


def test_directory_reader_with_unusual_file_names_returns_valid_locations(root):
    names = [" lead.jpg", "back\\slash.jpg", "data:x.jpg", "new\nline.jpg", "~/a.jpg"]
    create_files(root, *names, os.fsdecode(b"caf\xe8.jpg"), os.fsdecode(b"caf\xe9.jpg"))
    os.mkfifo(root / "pipe.jpg")
    os.mkfifo(root / " lead.txt")
    assert sorted(list_image_paths(root)) == sorted([*names, "caf\\xe8.jpg", "caf\\xe9.jpg"])
    assert all(Path(document.location).is_file() for document in read_documents(root))


def test_directory_reader_with_unreadable_entries_yields_invalid_rows(root, monkeypatch):
    create_files(root, "a.jpg", "locked/b.jpg", "z.jpg")
    (root / "drive").symlink_to("/not/mounted")
    (root / "gone.jpg").symlink_to("missing")
    original_scandir = os.scandir

    def scan_unless_locked(path):  # File permissions do not apply to the root user, as whom CI may run.
        if Path(path).name == "locked":
            raise PermissionError(errno.EACCES, "Permission denied")
        return original_scandir(path)

    monkeypatch.setattr(os, "scandir", scan_unless_locked)
    rows = read_documents(root).read_rows()
    assert [(row.name, row.error.reason if isinstance(row, InvalidRow) else None) for row in rows] == [
        ("a.jpg", None),
        ("drive", SkipReason.UNREADABLE_DIRECTORY),
        ("gone.jpg", SkipReason.UNREADABLE_FILE),
        ("locked", SkipReason.UNREADABLE_DIRECTORY),
        ("z.jpg", None),
    ]
    with pytest.raises(InvalidInputError, match="Permission denied"):
        read_documents(root / "locked")


def test_directory_reader_without_images_raises(root):
    create_files(root, "notes.txt")
    with pytest.raises(InvalidInputError, match="contains no JPEG"):
        read_documents(root)
