import html
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from es_acg.crawlers.extractors.page import MAX_TAG_COUNT, parse_page
from es_acg.errors import ItemError, SkipReason

PAGE_URL = "http://example.org/dir/page.html"
DATA_URL = "data:image/gif;base64,R0lGODlhAQABAAAAACw="


def extract_images(markup):
    return parse_page(markup.encode(), PAGE_URL).images


@pytest.mark.parametrize(
    ("markup", "expected_path"),
    [
        ("<IMG SRC=a.jpg>", "dir/a.jpg"),
        ('<img src="s.jpg" srcset="/w_400,h_300/a.jpg 400w, /w_800,h_600/a.jpg 800w">', "w_800,h_600/a.jpg"),
        ('<img src="s.jpg" srcset="a.jpg 2x">', "dir/a.jpg"),
        ('<picture><source type="image/jxl" srcset="a.jxl"><source srcset="a.webp"><img src="a.jpg">', "dir/a.webp"),
        ('<picture><source media="(max-width: 600px)" srcset="crop.jpg"><img src="a.jpg"></picture>', "dir/a.jpg"),
        (f'<img src="{DATA_URL}" data-src="a.jpg">', "dir/a.jpg"),
        ('<img src="wait.png" width=1 height=1 data-lazy-srcset="s.jpg 1x, a.jpg 2x">', "dir/a.jpg"),
        ('<img src="/img/blank.gif" data-hi-res-file="a.jpg">', "dir/a.jpg"),
        ("""<img src="blank.gif" data-src='{"load": "wait", "src": "//example.org/a.img?w=9"}'>""", "a.img?w=9"),
        ('<img src="a.jpg" data-src="/{width}/a.jpg">', "dir/a.jpg"),
        ('<p><img src="blur.jpg" alt="x"><noscript><img src="a.jpg" alt="x"></noscript>', "dir/a.jpg"),
        ('<img src="transparent.gif" style="background-image: url(a.jpg)">', "dir/a.jpg"),
        ('<div data-src="a.jpg"></div>', "dir/a.jpg"),
        ('<a href="a.jpg"><img src="thumb.jpg" width=40></a>', "dir/a.jpg"),
        ('<a href="/wiki/File:A.jpg"><img src="a.jpg"></a>', "dir/a.jpg"),
        ('<meta property="og:image" content="/a.jpg">', "a.jpg"),
        ('<meta property="og:image" content="a-1200x630.jpg"><img src="a.jpg">', "dir/a.jpg"),
        ('<script type="application/ld+json">{"@graph": [{"image": ["/a.jpg"], "logo": "l.jpg"}]}</script>', "a.jpg"),
        ('<img src="a.jpg"><p><base href="/late/"><base href="/second/">', "late/a.jpg"),
        ('<h1>Index of /dir</h1><a href="a.jpg">a.jpg</a>', "dir/a.jpg"),
    ],
)
def test_parse_page_returns_image_once_with_best_url(markup, expected_path):
    assert [image.url for image in extract_images(markup)] == [f"http://example.org/{expected_path}"]


@pytest.mark.parametrize(
    "markup",
    [
        '<img src="a.gif" width="1" height="1">',
        '<img src="a.png" style="width: 16px; height: 16px">',
        '<noscript><img src="//counter.example/p?id=1"></noscript>',
        '<img src="//counter.example/p?id=1" style="display:none">',
        '<img src="/img/site-logo.png">',
        '<img src="a.jpg" class="user-avatar">',
        '<img src="a.svg">',
        f'<img src="{DATA_URL}"><img src="spacer.gif"><img src="">',
        '<nav><img src="a.jpg"></nav><footer><img src="b.jpg"></footer>',
        '<template><img src="a.jpg"></template><!-- <img src="b.jpg"> --><img src="{{ url }}">',
    ],
)
def test_parse_page_skips_icons_tracking_pixels_and_placeholders(markup):
    assert extract_images(markup) == []


@pytest.mark.parametrize(
    "item_template",
    [
        "<li><a href=/{0}><img src={0}.jpg></a><p>{0}</p></li>",
        "<div><h3>{0}</h3><div><span><img src={0}.jpg></span></div></div>",
        "<div><a href=/{0}><img src={0}.jpg><span>{0}</span></a></div>",
        "<img src={0}.jpg><p>{0}</p>",
        "<img src={0}.jpg>{0}<br>",
        "<p>{0}</p><img src={0}.jpg>",
        "<h2>{0}</h2><p><img src={0}.jpg></p><p>{0}</p>",
        "<dt><img src={0}.jpg></dt><dd>{0}</dd>",
    ],
)
def test_parse_page_with_gallery_assigns_each_image_its_own_text(item_template):
    names = ["panda", "tiger", "zebra"]
    gallery = "".join(map(item_template.format, names))
    images = extract_images(f"<nav>Home</nav><div>{gallery}</div><footer>Imprint</footer>")
    assert [set(image.text.split()) for image in images] == [{name} for name in names]


def test_parse_page_with_table_takes_text_from_next_row():
    images = extract_images("<table><tr><td><img src=a.jpg><td><img src=b.jpg><tr><td>panda<td>tiger</table>")
    assert [image.text for image in images] == ["panda", "tiger"]


def test_parse_page_stores_each_kind_of_text_in_its_own_field():
    paragraph = "Giant pandas spend most of the day eating bamboo in the mountains."
    (image,) = extract_images(
        f"""<title>Zoo</title><ul class="main-nav"><li>Tickets</ul><article><p>{paragraph}</p>
        <figure><img src=a.jpg alt="A panda" title="Mei"><figcaption>At <b>lunch</b></figcaption></figure>
        <aside>Subscribe</aside></article><footer>Imprint <a rel=license href="/terms">terms</a></footer>"""
    )
    assert image.to_stored_fields() == {
        "title": "Mei\nZoo",
        "alt": "A panda",
        "caption": "At lunch",
        "text": paragraph,
        "licence": "http://example.org/terms",
        "snippets": ("At lunch", paragraph),
    }


def test_parse_page_with_license_beside_one_image_leaves_other_unlicensed():
    license_url = "https://creativecommons.org/licenses/by/4.0/"
    images = extract_images(f'<div><img src=a.jpg><a href="{license_url}">CC BY</a></div><div><img src=b.jpg></div>')
    assert [image.license for image in images] == [license_url, ""]


@pytest.mark.parametrize(
    ("text", "encoding", "head", "content_type"),
    [
        ("“Café” – 5 €", "cp1252", "<meta charset=ISO-8859-1>", None),
        ("“Café” – 5 €", "cp1252", "<meta charset=utf-8>", "text/html; charset=windows-1252"),
        ("パンダ①", "cp932", '<META HTTP-EQUIV="Content-Type" CONTENT="text/html; charset=Shift_JIS">', "text/html"),
        ("панда", "koi8-r", '<?xml version="1.0" encoding="KOI8-R"?>', None),
        ("панда", "cp1251", f"<html><head><script>{'x' * 9000}</script><meta charset=windows-1251>", None),
        ("熊貓", "gbk", "<meta charset=gb2312>", None),
        ("панда", "utf-8-sig", "", "text/html; charset=iso-8859-1"),
        ("панда", "utf-16", "", None),
        ("панда", "utf-8", "<!-- saved from url=(0014)about:internet -->\r\n", None),
        ("панда", "utf-8", "<meta charset=utf-16>", None),
        ("панда", "utf-8", "<meta charset=nonsense>", "text/html; charset=hex"),
    ],
)
def test_parse_page_detects_character_encoding(text, encoding, head, content_type):
    markup = f'{head}<FIGURE>\r\n<IMG SRC="Meine Bilder\\a.JPG" ALT="{text}">\r\n<FIGCAPTION>{text}\r\n</FIGURE>'
    (image,) = parse_page(markup.encode(encoding), PAGE_URL, content_type).images
    assert (image.url, image.alt, image.caption) == ("http://example.org/dir/Meine%20Bilder/a.JPG", text, text)


@pytest.mark.parametrize("prefix", ["<div>" * 3000, "<font><b>" * 1500, "<body></body></html>", "<p>\0</head>"])
def test_parse_page_after_malformed_prefix_finds_image(prefix):
    assert len(extract_images(f"{prefix}<img src=a.jpg>")) == 1


def test_parse_page_with_too_many_tags_raises_item_error():
    with pytest.raises(ItemError) as raised:
        extract_images("<i>" * (MAX_TAG_COUNT + 1))
    assert raised.value.reason is SkipReason.RESPONSE_TOO_LARGE


@pytest.mark.parametrize(
    "json_ld",
    ['{"image": "b.jpg"', r'{"image": "b.jpg", "name": "\ud800"}', "[" * 1_000_000],
    ids=["truncated", "lone surrogate", "deeply nested"],
)
def test_parse_page_with_invalid_json_ld_ignores_script(json_ld):
    images = extract_images(f'<script type="application/ld+json">{json_ld}</script><img src=a.jpg>')
    assert [image.url for image in images] == ["http://example.org/dir/a.jpg"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("markup", ['<?xml version="1.0"?><feed></feed>', "http://example.org/"])
def test_parse_page_with_non_html_neither_warns_nor_changes_filters(markup):
    filters = list(warnings.filters)
    assert extract_images(markup) == []
    assert warnings.filters == filters


# No sequence of these fragments hides an image that follows it.
CONTENT_FRAGMENTS = [
    *("<figure>", "</figure>", "<figcaption>", "</figcaption>", "<div>", "</div>", "<p>", "<p class=caption>"),
    *("<table>", "<tr>", "<td>", "</table>", "<h2>", "</h2>", "<picture>", "</picture>", "</a>", "word"),
    *("<img src=a.jpg>", "<img data-src=b.jpg>") * 2,
]
# These fragments may hide the following image, or give it another URL.
OVERRIDING_FRAGMENTS = [
    *("<noscript>", "</noscript>", "<nav>", "</nav>"),
    *("<a href=c.jpg>", "<source srcset=d.jpg>") * 2,
]


def extract_urls_after_fragments(fragments, alt):
    images = extract_images(f'{"".join(fragments)}<img src="e.jpg" alt="{html.escape(alt)}">')
    return [image.url for image in images]


@given(st.lists(st.sampled_from(CONTENT_FRAGMENTS + OVERRIDING_FRAGMENTS), max_size=60), st.text())
def test_parse_page_with_malformed_html_returns_only_source_urls(fragments, alt):
    source_urls = {f"http://example.org/dir/{name}.jpg" for name in "abcde"}
    assert set(extract_urls_after_fragments(fragments, alt)) <= source_urls


@given(st.lists(st.sampled_from(CONTENT_FRAGMENTS), max_size=60), st.text())
def test_parse_page_with_malformed_html_returns_last_image(fragments, alt):
    assert extract_urls_after_fragments(fragments, alt)[-1] == "http://example.org/dir/e.jpg"
