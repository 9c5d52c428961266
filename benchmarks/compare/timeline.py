"""Draws where a cold lease's time goes, from the figures that `run.py --json` wrote.

python benchmarks/timeline.py FIGURES.json > docs/cold-lease.svg
"""

import json
import sys
from pathlib import Path

COLOURS = {"attach": "#8d96a3", "upload": "#e69f00", "prefill": "#009e73", "decode": "#3b82f6"}
LEFT, WIDTH, ROW = 40, 660, 64


def draw(figures: dict) -> str:
    leases = {shape: figures[shape]["lazyengine"]["cold_gpu_s"] for shape in ("8b", "1b")}
    scale = WIDTH / max(lease["value"] for lease in leases.values())
    parts = [f'<text x="8" y="20" font-weight="bold">A cold standard answer, {figures["card"]}</text>']
    for row, (shape, lease) in enumerate(leases.items()):
        x, y = LEFT, 36 + row * ROW
        parts.append(f'<text x="8" y="{y + 18}">{shape.upper()}</text>')
        for column, (phase, colour) in enumerate(COLOURS.items()):
            seconds, key = lease["phases"][phase], LEFT + 140 * column
            parts += [
                f'<rect x="{x:.1f}" y="{y}" width="{seconds * scale:.1f}" height="26" fill="{colour}"/>',
                f'<rect x="{key}" y="{y + 34}" width="10" height="10" fill="{colour}"/>',
                f'<text x="{key + 15}" y="{y + 44}">{phase} {1000 * seconds:,.0f} ms</text>',
            ]
            x += seconds * scale
        parts.append(f'<text x="{x + 8:.1f}" y="{y + 18}">{lease["value"]:.2f} s</text>')
    size = f'width="{LEFT + WIDTH + 60}" height="{36 + len(leases) * ROW}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>"])


if __name__ == "__main__":
    print(draw(json.loads(Path(sys.argv[1]).read_text())))
