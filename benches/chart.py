#!/usr/bin/env python3
"""Draws the README's chart, docs/race.svg, from results.json."""

import statistics

from harness import HERE, Results, stored_results

# For each panel: its benchmark, its quantity, and two lines about it.
PANELS = [
    ("tls", "seconds", "A first load over TLS", "seconds for 2 GB from MinIO"),
    ("packed link", "seconds", "Behind 5 Gbit/s", "seconds for 2 GB"),
    ("step", "megabytes", "One training step", "MB that a warm node fetches"),
]
WIDTH, LEFT, LONGEST, ROW = 760, 370, 330, 17


def draw(results: Results) -> str:
    parts, y = [], 12
    for benchmark, quantity, title, unit in PANELS:
        medians = {name: statistics.median(row[quantity]) for name, row in results[benchmark].items()}
        parts.append(f'<text x="12" y="{y + 12}" font-weight="bold">{title}</text>')
        parts.append(f'<text x="12" y="{y + 12 + ROW}" fill="#57606a">{unit}</text>')
        for name, figure in sorted(medians.items(), key=lambda item: item[1]):
            length = max(1, figure / max(medians.values()) * LONGEST)
            colour = "#0b6bcb" if name.startswith("mega") else "#afb8c1"
            parts.append(f'<text x="{LEFT - 8}" y="{y + 12}" text-anchor="end">{name}</text>')
            parts.append(f'<rect x="{LEFT}" y="{y + 1}" width="{length:.0f}" height="{ROW - 3}" fill="{colour}"/>')
            parts.append(f'<text x="{LEFT + length + 6:.0f}" y="{y + 12}">{figure:.2f}</text>')
            y += ROW
        y += 16
    frame = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y}" font-family="sans-serif" font-size="13"'
    return "\n".join([f"<svg {frame}>", f'<rect width="{WIDTH}" height="{y}" fill="white"/>', *parts, "</svg>\n"])


if __name__ == "__main__":
    (HERE.parent / "docs/race.svg").write_text(draw(stored_results()))
