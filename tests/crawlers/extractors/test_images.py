import random

from hypothesis import given
from hypothesis import strategies as st

from es_acg.crawlers.extractors.images import SrcsetCandidate, parse_srcset

URLS = st.text("ab/.,(_=é", min_size=1).filter(lambda url: url == url.strip(","))
WIDTH_CANDIDATES = st.builds(SrcsetCandidate, URLS, st.integers(1, 9999), st.just(1))
DENSITY_CANDIDATES = st.builds(SrcsetCandidate, URLS, st.just(0), st.sampled_from([0.5, 1, 2]))
SRCSET_TOKENS = [
    *("a", "b,c", "d(", ",", ",", " ", " ", " ", "\n", "(", ")"),
    *("1x", "1.5x", ".5x", "1.x", "1e1x", "2X", "-1x", "9w", "0w", "1.5w", "+9w", "7h", "0h", "\xa0"),
]
SELECT_URLS_SCRIPT = """srcsets => Promise.all(srcsets.map(async srcset => {
    const image = Object.assign(new Image(), {srcset});
    await Promise.race([image.decode().catch(() => {}), new Promise(resolve => setTimeout(resolve, 20000))]);
    return decodeURI(image.currentSrc.slice(location.href.length));
}))"""


@given(st.lists(WIDTH_CANDIDATES | DENSITY_CANDIDATES), st.sampled_from([",", ", ", " ,\n\t", ",,"]))
def test_parse_srcset_with_valid_candidates_round_trips(candidates, separator):
    srcset = separator.join(f"{url} {width}w" if width else f"{url}\n{density}x" for url, width, density in candidates)
    assert parse_srcset(srcset) == candidates


def test_parse_srcset_with_random_input_agrees_with_chromium(website, browser):
    """Chromium selects one of the parsed URLs, and selects none only if none was parsed."""
    generator = random.Random(7)
    srcsets = ["".join(generator.choices(SRCSET_TOKENS, k=generator.randint(1, 7))) for _ in range(400)]
    srcsets = srcsets[:200] + [f"a {srcset}" for srcset in srcsets[200:]]
    srcsets += ["a 7h 9w", "a 9w 7h", "a 9w 0h", "a 9w 9w", "a 0w", "a 0x", "a 1x\xa0", "a 9w\xa07h"]
    website.routes["/"] = "<p>"
    website.default_route = b""
    page = browser.new_page()
    page.goto(website.url)

    selected_urls = page.evaluate(SELECT_URLS_SCRIPT, srcsets)

    for srcset, selected_url in zip(srcsets, selected_urls, strict=True):
        parsed_urls = [candidate.url for candidate in parse_srcset(srcset)]
        assert selected_url in (parsed_urls or [""]), repr(srcset)
    assert 50 < sum(map(bool, selected_urls)) < len(srcsets) - 50
