"""The output files of a ranking evaluation: TREC runs, and a plot of average precision (AP) by query."""

import re
from collections.abc import Mapping
from html import escape
from itertools import cycle
from pathlib import Path
from urllib.parse import quote

lazy from resvg_py import svg_to_bytes

from es_acg.document import Json
from es_acg.evaluation.ranking import BASELINE_RANKER, Run

MAX_PLOTTED_QUERIES = 60

# The colors of the runs. The first, gray, is the baseline's.
_COLORS = ("#999999", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000", "#7f3c8d", "#8c6d31")
_LABEL_WIDTH_PIXELS = 220
_AXIS_WIDTH_PIXELS = 500
_ROW_HEIGHT_PIXELS = 18
_TOP_MARGIN_PIXELS = 50


def write_runs(path: Path, runs: Mapping[str, Run]) -> list[Path]:
    """Write `runs` in TREC format, and return the paths. The baseline is written only if it is the only run.

    trec_eval expects one run in a file, so several runs go to `path` with the ranker's name before its suffix.
    """
    rankers = [ranker for ranker in runs if ranker != BASELINE_RANKER] or [BASELINE_RANKER]
    run_paths = [path.with_stem(f"{path.stem}.{ranker}") for ranker in rankers] if len(rankers) > 1 else [path]
    for ranker, run_path in zip(rankers, run_paths, strict=True):
        with run_path.open("w", encoding="utf-8") as stream:
            for query_id, ranking in runs[ranker].rankings.items():
                stream.writelines(
                    f"{_escape_id(query_id)} Q0 {_escape_id(hit_id)} {rank} {len(ranking) - rank + 1} {ranker}\n"
                    for rank, hit_id in enumerate(ranking, 1)
                )
    return run_paths


def select_most_changed_queries(results: Json, limit: int) -> list[str]:
    """Return up to `limit` query ids of `results`, from the first ranker's largest gain in AP to its largest loss.

    If there are more queries, those in the middle are omitted.
    """
    baseline, *other_rankers = (result["per_query"] for result in results["rankers"].values())
    first_ranker = other_rankers[0] if other_rankers else baseline
    query_ids = sorted(baseline, key=lambda query_id: baseline[query_id]["map"] - first_ranker[query_id]["map"])
    if len(query_ids) <= limit:
        return query_ids
    return query_ids[: limit // 2] + query_ids[-limit // 2 :]


def write_plot(path: Path, results: Json, queries: Mapping[str, str]) -> None:
    """Plot the AP of `queries` under each ranker of `results`, as PNG if `path` has that suffix and else as SVG."""
    svg = _render_plot(results, queries)
    if path.suffix.lower() == ".png":
        path.write_bytes(svg_to_bytes(svg_string=svg, zoom=2))
    else:
        path.write_text(svg, encoding="utf-8")


def _render_plot(results: Json, queries: Mapping[str, str]) -> str:
    rankers = results["rankers"]
    rows = [("mean (MAP)", [result["map"] for result in rankers.values()])]
    for query_id in select_most_changed_queries(results, MAX_PLOTTED_QUERIES):
        rows.append((queries[query_id], [result["per_query"][query_id]["map"] for result in rankers.values()]))
    bottom = _TOP_MARGIN_PIXELS + _ROW_HEIGHT_PIXELS * max(len(rows), len(rankers))
    right = _LABEL_WIDTH_PIXELS + _AXIS_WIDTH_PIXELS
    elements = [_render_text(_LABEL_WIDTH_PIXELS + _AXIS_WIDTH_PIXELS / 2, 20, "Average precision by query", "middle")]
    for tick in range(6):
        x = _LABEL_WIDTH_PIXELS + _AXIS_WIDTH_PIXELS * tick / 5
        elements.append(f'<path d="M{x} 35V{bottom}" stroke="#eee"/>')
        elements.append(_render_text(x, bottom + 15, f"{tick / 5:g}", "middle"))
    for row_index, (label, precisions) in enumerate(rows):
        y = _TOP_MARGIN_PIXELS + _ROW_HEIGHT_PIXELS * row_index
        x_positions = [round(_LABEL_WIDTH_PIXELS + _AXIS_WIDTH_PIXELS * precision, 1) for precision in precisions]
        elements.append(_render_text(_LABEL_WIDTH_PIXELS - 12, y + 4, label[:30], "end"))
        elements.append(f'<path d="M{min(x_positions)} {y}H{max(x_positions)}" stroke="#bbb"/>')
        elements += [_render_marker(x, y, color) for x, color in zip(x_positions, cycle(_COLORS), strict=False)]
    for row_index, ranker in enumerate(rankers):
        y = _TOP_MARGIN_PIXELS + _ROW_HEIGHT_PIXELS * row_index
        elements += [
            _render_marker(right + 30, y, _COLORS[row_index % len(_COLORS)]),
            _render_text(right + 40, y + 4, ranker, "start"),
        ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{right + 180}" height="{bottom + 30}" font-size="12" '
        'font-family="Helvetica, Arial, Liberation Sans, DejaVu Sans, sans-serif">'
        f'<rect width="100%" height="100%" fill="white"/>{"".join(elements)}</svg>'
    )


def _render_text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape("".join(filter(str.isprintable, text)))}</text>'


def _render_marker(x: float, y: float, color: str) -> str:
    return f'<circle cx="{x}" cy="{y}" r="4" fill="{color}"/>'


def _escape_id(identifier: str) -> str:
    """Percent-encode the whitespace in `identifier`, because whitespace separates the columns of a run file."""
    return re.sub(r"\s", lambda match: quote(match[0]), identifier)
