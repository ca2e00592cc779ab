#!/usr/bin/env python3
"""Draws the README's chart, docs/race.svg, from results.json."""

import json
import statistics
from pathlib import Path

HERE = Path(__file__).parent
SCENARIOS = {
    "cold": "empty cache",
    "link": "behind 5 Gbit/s",
    "stragglers": "2% slow replies",
    "far": "a far store",
    "disk": "restart from disk",
    "hot": "restart from memory",
}
COLOURS = {"mega": "#0b6bcb", "mega-borrow": "#7db7f0"}
WIDTH, LEFT, LONGEST, ROW = 760, 290, 400, 17


def draw(results: dict[str, dict[str, dict[str, list[float]]]]) -> str:
    parts, y = (
        ['<text x="12" y="22" font-weight="bold">Seconds to load 2 GB; each scenario has its own scale</text>'],
        40,
    )
    for scenario, words in SCENARIOS.items():
        medians = {name: statistics.median(row["seconds"]) for name, row in results[scenario].items()}
        parts.append(f'<text x="12" y="{y + 12}" font-weight="bold">{scenario}</text>')
        parts.append(f'<text x="12" y="{y + 12 + ROW}" fill="#57606a">{words}</text>')
        for name, seconds in sorted(medians.items(), key=lambda item: item[1]):
            length, colour = seconds / max(medians.values()) * LONGEST, COLOURS.get(name, "#afb8c1")
            parts.append(f'<text x="{LEFT - 8}" y="{y + 12}" text-anchor="end">{name}</text>')
            parts.append(f'<rect x="{LEFT}" y="{y + 1}" width="{length:.0f}" height="{ROW - 3}" fill="{colour}"/>')
            parts.append(f'<text x="{LEFT + length + 6:.0f}" y="{y + 12}">{seconds:.2f}</text>')
            y += ROW
        y += 12
    frame = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y}" font-family="sans-serif" font-size="13"'
    return "\n".join([f"<svg {frame}>", f'<rect width="{WIDTH}" height="{y}" fill="white"/>', *parts, "</svg>\n"])


if __name__ == "__main__":
    (HERE.parent / "docs/race.svg").write_text(draw(json.loads((HERE / "results.json").read_text())))
