"""Draws where a cold lease's time goes, as SVG."""

import statistics

from benchmarks.support.records import select

COLOURS = {"attach": "#8d96a3", "upload": "#e69f00", "prefill": "#009e73", "decode": "#3b82f6"}
LEFT, WIDTH, ROW = 40, 660, 64


def draw_timeline(records: list[dict], card: str) -> str:
    leases = {shape: _median_phases(records, shape) for shape in ("8b", "1b")}
    scale = WIDTH / max(sum(phases.values()) for phases in leases.values())
    parts = [f'<text x="8" y="20" font-weight="bold">A cold standard answer, {card}</text>']
    for row, (shape, phases) in enumerate(leases.items()):
        x, y = LEFT, 36 + row * ROW
        parts.append(f'<text x="8" y="{y + 18}">{shape.upper()}</text>')
        for column, (phase, colour) in enumerate(COLOURS.items()):
            seconds = phases[phase]
            legend = LEFT + 140 * column
            parts += [
                f'<rect x="{x:.1f}" y="{y}" width="{seconds * scale:.1f}" height="26" fill="{colour}"/>',
                f'<rect x="{legend}" y="{y + 34}" width="10" height="10" fill="{colour}"/>',
                f'<text x="{legend + 15}" y="{y + 44}">{phase} {1000 * seconds:,.0f} ms</text>',
            ]
            x += seconds * scale
    size = f'width="{LEFT + WIDTH + 20}" height="{36 + len(leases) * ROW}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _median_phases(records: list[dict], shape: str) -> dict[str, float]:
    leases = select(records, f"lazyengine {shape}", "cold_gpu_s")
    reports = [lease["phases"] for lease in leases if "phases" in lease]
    return {phase: statistics.median(report[phase] for report in reports) for phase in COLOURS}
