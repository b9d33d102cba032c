import os

import pytest

import es_acg
from es_acg.errors import InvalidInputError, ItemError, SkipReason
from es_acg.images.loader import MAX_FILE_BYTES, ImageLoader, read_image_bytes
from tests.support.engines import parametrize_engines
from tests.support.products import (
    IMAGE_OPTIONS,
    VECTOR_OPTIONS,
    ProductIndex,
    build_image_documents,
    generate_products,
    get_report_counts,
)
from tests.support.websites import Response, Website, build_redirect, generate_image

IMAGE = generate_image(1)
OTHER_IMAGE = generate_image(2)


@pytest.fixture
def image_path(tmp_path):
    path = tmp_path / "images" / "shoes" / "red one.jpg"
    path.parent.mkdir(parents=True)
    path.write_bytes(IMAGE)
    return path


@pytest.fixture
def image_directory(image_path):
    return image_path.parents[1]


def get_skip_reason(read_image, location):
    with pytest.raises(ItemError) as raised:
        read_image(location)
    return raised.value.reason


def test_read_image_bytes_reads_path_and_private_url(image_path, website):
    website.routes["/a.jpg"] = IMAGE
    assert read_image_bytes(str(image_path)) == read_image_bytes(f"{website.url}/a.jpg") == IMAGE


def test_read_image_bytes_with_unusable_path_raises_item_error(image_path):
    os.truncate(image_path, MAX_FILE_BYTES + 1)
    assert get_skip_reason(read_image_bytes, str(image_path)) == SkipReason.FILE_TOO_LARGE
    assert get_skip_reason(read_image_bytes, str(image_path.parent)) == SkipReason.NOT_A_FILE
    assert get_skip_reason(read_image_bytes, f"{image_path}.missing") == SkipReason.FILE_NOT_FOUND
    assert get_skip_reason(read_image_bytes, "a\0.jpg") == SkipReason.UNREADABLE_FILE


def test_image_loader_with_invalid_base_names_parameter(image_path, website):
    for image_base in (str(image_path), f"{website.url}/media?size=large"):
        with pytest.raises(InvalidInputError, match=r"image_base \(--image-base\)"):
            ImageLoader(image_base)


def test_get_file_signature_has_stable_format(image_path, image_directory, website):
    os.truncate(image_path, 255)
    os.utime(image_path, (0, 1))
    loader = ImageLoader(str(image_directory))
    assert loader.get_file_signature("shoes/red one.jpg") == "ff-3e8"
    assert loader.get_file_signature("missing.jpg") == loader.get_file_signature("../outside.jpg") == "unread"
    assert loader.get_file_signature(f"{website.url}/a.jpg") == ""


def test_read_image_resolves_every_form_of_path(image_path, image_directory):
    loader = ImageLoader(str(image_directory))
    relative_paths = ["shoes/red one.jpg", "/shoes/red one.jpg", "shoes\\red one.jpg"]
    for location in (*relative_paths, str(image_path), image_path.as_uri()):
        assert loader.read_image(location) == IMAGE


def test_read_image_rejects_files_outside_base(image_directory):
    private_path = image_directory.with_name("images-private.jpg")
    private_path.write_bytes(OTHER_IMAGE)
    private_name = private_path.name
    (image_directory / "link.jpg").symlink_to(private_path)
    read_image = ImageLoader(str(image_directory)).read_image
    for location in (f"../{private_name}", f"shoes/../../{private_name}", f"..\\{private_name}", "link.jpg"):
        assert get_skip_reason(read_image, location) == SkipReason.OUTSIDE_IMAGE_BASE
    for location in (str(private_path), private_path.as_uri()):
        assert get_skip_reason(read_image, location) == SkipReason.FILE_NOT_FOUND
    assert get_skip_reason(read_image, "a\0.jpg") == SkipReason.INVALID_URL


def test_read_image_without_base_rejects_all_files(image_path, monkeypatch):
    monkeypatch.chdir(image_path.parent)
    read_image = ImageLoader(None).read_image
    assert get_skip_reason(read_image, image_path.name) == SkipReason.RELATIVE_URL
    assert get_skip_reason(read_image, str(image_path)) == SkipReason.RELATIVE_URL
    assert get_skip_reason(read_image, image_path.as_uri()) == SkipReason.INVALID_URL


def test_read_image_resolves_every_form_of_url(website):
    website.routes["/media/red%20one.jpg"] = IMAGE
    loader = ImageLoader(f"{website.url}/media")
    url = f"{website.url}/media/red one.jpg"
    for location in ("red one.jpg", "/red%20one.jpg", "/media/red one.jpg", url, url.removeprefix("http:")):
        assert loader.read_image(location) == IMAGE


def test_read_image_sends_no_request_to_private_url_outside_base(website, image_directory):
    with Website() as other_site:
        website.default_route = other_site.default_route = IMAGE
        website.routes["/media/moved.jpg"] = build_redirect(f"{other_site.url}/a.jpg")
        read_image = ImageLoader(f"{website.url}/media/").read_image
        absolute_urls = [f"{other_site.url}/a.jpg", f"{website.url}/admin.jpg"]
        for location in (*absolute_urls, "../admin.jpg", "..%2Fadmin.jpg", "moved.jpg"):
            assert get_skip_reason(read_image, location) == SkipReason.PRIVATE_ADDRESS
        for unrelated_base in (None, str(image_directory)):
            read_image = ImageLoader(unrelated_base).read_image
            assert get_skip_reason(read_image, f"{website.url}/media/a.jpg") == SkipReason.PRIVATE_ADDRESS
        assert (website.paths, other_site.paths) == (["/media/moved.jpg"], [])


def test_read_image_without_base_trusts_only_other_ports_of_engine_host(website):
    with Website() as engine_site, Website("127.0.0.2") as other_site:
        website.default_route = engine_site.default_route = other_site.default_route = IMAGE
        website.routes["/moved.jpg"] = build_redirect(f"{engine_site.url}/a.jpg")
        read_image = ImageLoader(None, engine_site.url).read_image
        assert read_image(f"{website.url}/a.jpg") == IMAGE
        for url in (f"{engine_site.url}/a.jpg", f"{other_site.url}/a.jpg", f"{website.url}/moved.jpg"):
            assert get_skip_reason(read_image, url) == SkipReason.PRIVATE_ADDRESS
        read_image = ImageLoader(f"{other_site.url}/media", engine_site.url).read_image
        assert get_skip_reason(read_image, f"{website.url}/a.jpg") == SkipReason.PRIVATE_ADDRESS
        assert engine_site.paths == other_site.paths == []


@pytest.mark.usefixtures("disable_retry_delays")
def test_read_image_retries_after_status_503(website):
    responses = iter([Response(503), IMAGE])
    website.routes["/a.jpg"] = lambda handler: next(responses)
    assert ImageLoader(website.url).read_image("a.jpg") == IMAGE


@parametrize_engines("es9")
def test_attach_downloads_each_url_once_and_embeds_like_ingest(engine, website, image_directory, tmp_path, fake_model):
    website.routes |= {"/a.jpg": IMAGE, "/b.jpg": OTHER_IMAGE, "/text.jpg": b"not an image"}
    documents = build_image_documents(
        first="a.jpg", duplicate=["a.jpg", "b.jpg"], late="late.jpg", text="text.jpg", empty=None
    )
    products = ProductIndex(engine, documents)

    report = products.attach(**IMAGE_OPTIONS, image_base=website.url.replace("//", "//shop:hunter2@"), model=fake_model)
    assert (report.done["attached"], report.skipped["HTTP 404"], report.skipped.total()) == (2, 1, 3)
    assert sorted(website.paths) == ["/a.jpg", "/late.jpg", "/text.jpg"]
    assert website.requests[0].headers["authorization"].startswith("Basic ")
    assert "hunter2" not in str(products.get_mappings())
    with es_acg.open_index(tmp_path / "reference.db") as index:
        index.add(es_acg.read_documents(image_directory), model=fake_model)
        (expected,) = es_acg.export(index)
    features = products.get_acg_objects()
    for key in ("vector", "thumbnail"):
        assert features["first"][key] == features["duplicate"][key] == expected["acg"][key]

    website.routes["/late.jpg"] = OTHER_IMAGE
    products.update_document("duplicate", {"media": {"url": "missing.jpg"}})
    report = products.attach()
    assert (report.done["attached"], report.done["unchanged"]) == (1, 1)
    assert website.paths.count("/a.jpg") == 1
    features = products.get_acg_objects()
    assert {document_id for document_id in features if features[document_id].get("vector")} == {"first", "late"}


@parametrize_engines("es9")
def test_attach_keeps_vector_of_missing_file_and_embeds_replaced_file(engine, image_path, image_directory, fake_model):
    products = ProductIndex(engine, build_image_documents(shoe="shoes/red one.jpg"))
    products.attach(**IMAGE_OPTIONS, image_base=image_directory, model=fake_model)
    original_features = products.get_acg_objects()
    image_path.unlink()
    assert get_report_counts(products.attach()) == {"file not found": 1}
    assert products.get_acg_objects() == original_features
    image_path.write_bytes(OTHER_IMAGE)
    assert get_report_counts(products.attach()) == {"updated": 1}
    assert products.get_acg_objects()["shoe"]["vector"] != original_features["shoe"]["vector"]


@parametrize_engines("os3")
def test_attach_with_vector_field_and_image_base_adds_only_thumbnails(engine, image_directory):
    documents = generate_products(2)
    documents["p0"]["media"]["url"] = "shoes/red one.jpg"
    documents["p1"]["media"]["url"] = "missing.jpg"
    products = ProductIndex(engine, documents)

    def get_vectors():
        return {document_id: features["vector"] for document_id, features in products.get_acg_objects().items()}

    assert get_report_counts(products.attach(**VECTOR_OPTIONS, image_field="media.url")) == {"attached": 2}
    expected_vectors = get_vectors()
    products.attach(image_base=image_directory)
    assert get_vectors() == expected_vectors
    with es_acg.open_index(products.url) as index:
        thumbnails = index.storage.load_thumbnails(["p0", "p1"])
    assert list(thumbnails) == ["p0"]
    assert thumbnails["p0"][6:10] == b"JFIF"
