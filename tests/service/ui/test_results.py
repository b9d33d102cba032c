"""The page shows what the API returns, and its URL holds its state."""

from itertools import combinations

from playwright.sync_api import expect

from tests.service.ui.helpers import (
    get_api_ids,
    get_card_ids,
    get_section,
    search_api,
    wait_for_image_dialog,
    wait_for_results,
)

# Renders 40 pseudo-random graphs, every second one with a hub. Returns each node's left, top, right and bottom.
MEASURE_RANDOM_GRAPHS_SCRIPT = """async (moduleUrl) => {
    const { renderGraph } = await import(moduleUrl);
    const container = document.body.appendChild(document.createElement("div"));
    container.className = "graph";
    let seed = 1;
    const nextRandom = () => (seed = (seed * 16807) % 2147483647) / 2147483647;
    return Array.from({ length: 40 }, (_, graphIndex) => {
        const concepts = Array.from({ length: graphIndex < 10 ? graphIndex + 2 : 25 }, (_, index) => ({
            word: index + "m".repeat(20 * nextRandom() ** 2),
            count: 1 + Math.floor(99 * nextRandom()),
        }));
        const edges = concepts.flatMap((source, index) => concepts.slice(0, index).map((target) => ({
            from: source.word,
            to: target.word,
            weight: nextRandom() + (graphIndex % 2) * (target === concepts[0]),
        })));
        const graph = container.appendChild(renderGraph({ concepts, edges, thumbnails: new Map() }));
        const boxes = [...graph.querySelectorAll(".node")].map((node) => node.getBBox());
        graph.remove();
        return boxes.map(({ x, y, width, height }) => [x, y, x + width, y + height]);
    });
}"""


def format_rank_change(change):
    if not change:
        return "="
    return f"↑{change}" if change > 0 else f"↓{-change}"


def test_search_shows_both_orders_side_by_side_with_rank_changes(open_page, service_url):
    page = open_page(service_url)
    expect(page.get_by_role("heading", name="607 images in photos")).to_be_visible()
    page.get_by_role("searchbox").fill("dog")
    page.get_by_role("button", name="Search").click()
    text_order = get_api_ids(service_url, size=500)
    reranked_order = get_api_ids(service_url, size=500, ranker="default")
    assert text_order[:24] != reranked_order[:24]
    for column_id, expected_ids in ("before", text_order[:24]), ("after", reranked_order[:24]):
        assert get_card_ids(page, column_id) == expected_ids
        changes = [text_order.index(document_id) - reranked_order.index(document_id) for document_id in expected_ids]
        assert page.locator(f"#{column_id} .rank-change").all_inner_texts() == list(map(format_rank_change, changes))
    assert page.url == f"{service_url}/?q=dog"
    expect(page.get_by_role("status")).to_have_text(f"{len(text_order)} hits, all re-ranked")
    assert page.locator("#before").bounding_box()["y"] == page.locator("#after").bounding_box()["y"]
    page.wait_for_function(
        "() => [...document.querySelectorAll('.card img')].filter(image => image.naturalWidth).length == 48"
    )
    expect(page.get_by_role("contentinfo")).to_contain_text("Images: CC0")


def test_pagination_continues_in_text_order_after_window(open_page, service_url):
    page = open_page(f"{service_url}/?q=dog&window=30")
    card_ids = get_card_ids(page)
    for _ in range(2):
        page.get_by_role("link", name="Next").click()
        card_ids += get_card_ids(page)
    text_order = get_api_ids(service_url, size=72)
    assert sorted(card_ids[:30]) == sorted(text_order[:30])
    assert card_ids[30:] == text_order[30:]
    expect(page.locator("#after header")).to_contain_text("Past the window")
    page.locator("#after .card a").first.click()
    expect(wait_for_image_dialog(page)).to_contain_text("It was not re-ranked")
    page.get_by_role("link", name="More like this").click()
    expect(page.get_by_role("link", name="Most like this")).to_be_visible()
    assert get_card_ids(page) != card_ids[:24]
    page.go_back()
    wait_for_image_dialog(page)
    page.keyboard.press("Escape")
    page.get_by_role("link", name="Previous").click()
    assert get_card_ids(page) == card_ids[24:48]


def test_exclusion_applies_to_both_grids(open_page, service_url):
    page = open_page(f"{service_url}/?q=dog+-husky")
    card_ids = get_card_ids(page, "before") + get_card_ids(page)
    assert len(card_ids) == 48
    assert not set(card_ids) & set(get_api_ids(service_url, query="husky", size=500))


def test_chip_click_selects_concept_and_header_link_clears_it(open_page, service_url):
    page = open_page(f"{service_url}/?q=dog")
    initial_ids = get_card_ids(page)
    concepts = search_api(service_url, ranker="default")["acg"]["concepts"]
    expected_labels = [f"{concept['word']} {concept['count']}" for concept in concepts]
    expect(page.locator(".chip:has(img)")).to_have_text(expected_labels)
    page.locator(".chip", has_text="husky").click()
    assert get_card_ids(page) == get_api_ids(service_url, concept="husky") != initial_ids
    assert page.url == f"{service_url}/?q=dog&concept=husky"
    expect(page.locator(".chip[aria-current]")).to_be_focused()
    page.get_by_role("link", name="Narrowed to husky").click()
    assert get_card_ids(page) == initial_ids


def test_graph_node_highlights_neighbors_and_selects_concept(open_page, service_url):
    page = wait_for_results(open_page(f"{service_url}/?q=dog"))
    summary = search_api(service_url, ranker="default")["acg"]
    expect(page.locator(".node text")).to_have_text([concept["word"] for concept in summary["concepts"]])
    strongest_edge = max(summary["edges"], key=lambda edge: edge["weight"])
    page.locator(f".node[data-key='node {strongest_edge['from']}']").hover()
    assert strongest_edge["to"] in page.locator(".node.highlighted text").all_text_contents()
    page.locator(".node[data-key='node puppy'] image").click()
    assert get_card_ids(page) == get_api_ids(service_url, concept="puppy")


def test_render_graph_with_many_nodes_has_no_overlaps(open_page, service_url):
    page = open_page(service_url)
    module_url = page.locator("link[href$='concepts.js']").evaluate("link => link.href")
    graphs = page.evaluate(MEASURE_RANDOM_GRAPHS_SCRIPT, module_url)
    assert len(graphs[-1]) == 25
    for boxes in graphs:
        assert all(0 <= left < right <= 360 for left, _, right, _ in boxes)
        for (left, top, right, bottom), (other_left, other_top, other_right, other_bottom) in combinations(boxes, 2):
            assert right <= other_left or other_right <= left or bottom <= other_top or other_bottom <= top


def test_ranker_and_distance_selection_updates_url_and_history(open_page, service_url):
    page = open_page(f"{service_url}/?q=dog")
    default_ids = get_card_ids(page)
    page.get_by_label("Ranker").select_option("rwalk")
    rwalk_ids = get_card_ids(page)
    page.get_by_label("Distance").select_option("text")
    assert get_card_ids(page) == get_api_ids(service_url, ranker="rwalk", distance="text") != rwalk_ids
    assert page.url == f"{service_url}/?q=dog&ranker=rwalk&distance=text"
    page.reload()
    expect(page.get_by_label("Distance")).to_have_value("text")
    page.go_back()
    expect(page.get_by_label("Distance")).to_have_value("acg")
    assert get_card_ids(page) == get_api_ids(service_url, ranker="rwalk") == rwalk_ids != default_ids
    page.go_back()
    expect(page.get_by_label("Ranker")).to_have_value("default")
    assert get_card_ids(page) == default_ids


def test_image_dialog_shows_text_tags_source_and_explanation(open_page, service_url, external_site):
    page = open_page(f"{service_url}/?q=dog")
    hit = search_api(service_url, explain=True)["hits"]["hits"][2]
    source = hit["_source"]
    page.locator("#after .card a").nth(2).click()
    dialog = wait_for_image_dialog(page)
    expect(dialog.get_by_role("img", name=source["title"])).to_be_visible()
    expect(get_section(dialog, "Text").locator("dd")).to_have_text([source["title"]])
    expect(get_section(dialog, "People’s tags").get_by_role("link")).to_have_text(source["tags"])
    expect(get_section(dialog, "Predicted tags").get_by_role("link")).to_have_text(["outdoors"])
    source_link = get_section(dialog, "Source").get_by_role("link")
    expect(source_link).to_have_attribute("href", f"{external_site.url}/{hit['_id']}")
    expect(get_section(dialog, "Source")).to_contain_text("CC0")
    expect(dialog).to_contain_text(hit["_explanation"]["description"])
    part_names = [detail["description"] for detail in hit["_explanation"]["details"][0]["details"]]
    expect(dialog.locator(".score-parts li > :first-child")).to_have_text(part_names)

    page.reload()
    wait_for_image_dialog(page).get_by_role("link", name="More like this").click()
    expected_ids = get_api_ids(service_url, like=hit["_id"], retrieval="hybrid")
    assert get_card_ids(page) == expected_ids != get_api_ids(service_url, ranker="default")
    expect(dialog).to_be_hidden()
    page.go_back()
    wait_for_image_dialog(page).get_by_role("link", name=source["tags"][-1]).click()
    expect(page.get_by_role("searchbox")).to_have_value(source["tags"][-1])


def test_open_parameter_shows_hit_from_another_page(open_page, service_url):
    last_id = get_api_ids(service_url, size=500, ranker="default")[-1]
    page = open_page(f"{service_url}/?q=dog&open={last_id}")
    expect(get_section(wait_for_image_dialog(page), "Source")).to_contain_text(last_id)
    page.mouse.click(2, 2)  # The backdrop.
    expect(page).to_have_url(f"{service_url}/?q=dog")


def test_overview_sample_click_starts_search(open_page, service_url):
    page = open_page(service_url)
    page.locator(".samples a").first.click()
    assert get_card_ids(page) == get_api_ids(service_url, ranker="default")


def test_keyboard_shortcuts_search_navigate_and_mark(open_page, service_url):
    page = open_page(f"{service_url}/?q=cat")
    wait_for_results(page).keyboard.type("/dog\n")
    card_ids = get_card_ids(page)
    for key in "ArrowDown", "ArrowRight", "y", "Enter":
        page.keyboard.press(key)
    relevant_button = wait_for_image_dialog(page).get_by_role("button", name="Relevant", exact=True)
    expect(relevant_button).to_have_attribute("aria-pressed", "true")
    page.keyboard.press("ArrowRight")
    expect(page).to_have_url(f"{service_url}/?q=dog&open={card_ids[2]}")
    page.keyboard.press("n")
    page.keyboard.press("Escape")
    card = page.locator("#after .card").nth(2)
    expect(card.locator("a")).to_be_focused()
    expect(card.get_by_role("button", name="Not relevant")).to_have_attribute("aria-pressed", "true")
    for _ in range(3):
        page.keyboard.press("ArrowLeft")
    expect(page.locator("#before .card:focus-within")).to_have_count(1)
