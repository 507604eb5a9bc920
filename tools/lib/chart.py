"""Draws figures against message size, on logarithmic axes, as SVG."""

import math
from html import escape

WIDTH, HEIGHT = 480, 320
LEFT, RIGHT, TOP, BOTTOM = 56, 456, 36, 256
COLOURS = ("#d55e00", "#0072b2", "#56b4e9", "#009e73", "#777777", "#cc79a7")


def size_text(size: int) -> str:
    power = max(size.bit_length() - 1, 0) // 10
    return f"{size / 1024**power:g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def label(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(text)}</text>'


def line(points: list[tuple[float, float]], colour: str, width: int = 1) -> str:
    corners = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{corners}" fill="none" stroke="{colour}" stroke-width="{width}"/>'


def draw(title: str, series: dict[str, dict[int, float]]) -> str:
    """`series` has each line's figures by size, all above zero."""
    sizes = sorted({size for figures in series.values() for size in figures})
    powers = [math.log10(figure) for figures in series.values() for figure in figures.values()]
    lowest, highest = math.floor(min(powers)), math.floor(max(powers)) + 1
    span = math.log2(sizes[-1] / sizes[0]) or 1

    def x_of(size: int) -> float:
        return LEFT + (RIGHT - LEFT) * math.log2(size / sizes[0]) / span

    def y_of(power: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (power - lowest) / (highest - lowest)

    parts = ['<rect width="100%" height="100%" fill="white"/>', label(WIDTH / 2, 20, title)]
    for power in range(lowest, highest + 1):
        y = y_of(power)
        parts += [line([(LEFT, y), (RIGHT, y)], "#dddddd")]
        parts += [label(LEFT - 6, y + 4, f"{10.0**power:g}", "end")]
    for size in sizes[::-2]:
        x = x_of(size)
        parts += [line([(x, TOP), (x, BOTTOM)], "#dddddd"), label(x, BOTTOM + 16, size_text(size))]
    for index, (name, figures) in enumerate(series.items()):
        if not figures:
            continue  # It keeps its colour for another chart.
        colour, width = COLOURS[index % len(COLOURS)], 3 if index == 0 else 2
        points = [(x_of(size), y_of(math.log10(figures[size]))) for size in sorted(figures)]
        x, y = LEFT + index % 3 * 140, BOTTOM + 34 + index // 3 * 18
        parts += [line(points, colour, width), line([(x, y), (x + 20, y)], colour, width)]
        parts += [label(x + 26, y + 4, name, "start")]
    frame = f'width="{WIDTH}" height="{HEIGHT}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])
