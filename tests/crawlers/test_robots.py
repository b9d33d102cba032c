import json

from es_acg.crawlers.robots import MAX_ROBOTS_BYTES, RobotsRules


def test_robots_rules_pass_standard_conformance_cases(data_directory):
    all_cases = map(json.loads, (data_directory / "robots.jsonl").read_bytes().splitlines())
    cases = [case for case in all_cases if not case["google_only"]]
    pass_count = 0
    for case in cases:
        rules = RobotsRules(case["robots_latin1"].encode("latin-1"), case["agent"])
        pass_count += rules.is_allowed(case["url"]) == case["allowed"]
    assert len(cases) == 124
    assert pass_count >= 119


def test_robots_rules_drop_line_truncated_by_size_limit():
    prefix = b"User-agent: *\nDisallow: /\n"
    truncated_line = b"\nAllow: /"
    padding = b"#" * (MAX_ROBOTS_BYTES - len(prefix + truncated_line))
    assert not RobotsRules(prefix + padding + truncated_line).is_allowed("http://example.org/a")
