"""Draws the ratios and their targets."""

import math
from collections.abc import Sequence
from html import escape

from report import Score, three_digits

WIDTH = 760
LEFT, RIGHT, TOP = 270, 60, 70
BAR, GAP = 14, 12
COLOURS = {"host": "#2b6cb0", "tcp": "#dd8a2b"}


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def ratios(scores: Sequence[Score]) -> str:
    """Bars that start at a ratio of 1, on a logarithmic axis."""
    values = [1, 10, *(score.ratio for score in scores), *(score.target or 1 for score in scores)]
    low, high = math.log(min(values)), math.log(max(values))

    def x_of(ratio: float) -> float:
        return LEFT + (WIDTH - LEFT - RIGHT) * (math.log(ratio) - low) / (high - low)

    bars, y = [], TOP
    for title in dict.fromkeys(score.title for score in scores):
        row = [score for score in scores if score.title == title]
        bars.append(text(LEFT - 10, y + BAR * len(row) / 2 + 4, title.replace("`", ""), "end"))
        for score in row:
            start, end = sorted((x_of(1), x_of(score.ratio)))
            bars.append(box(start, y, end - start, BAR - 1, COLOURS[score.setup.name]))
            if score.target:
                bars.append(box(x_of(score.target) - 1, y, 2, BAR - 1, "#000"))
            label = max(end, x_of(score.target or 1)) + 6
            bars.append(text(label, y + BAR - 3, three_digits(score.ratio)))
            y += BAR
        y += GAP

    axis = []
    for tick in (step * 10**power for power in range(-2, 4) for step in (1, 3)):
        if low <= math.log(tick) <= high:
            axis.append(box(x_of(tick), TOP - 6, 1, y - TOP, "#ddd"))
            axis.append(text(x_of(tick), y + 10, f"{tick:g}", "middle"))

    keys = {score.setup.title: (COLOURS[score.setup.name], 12) for score in scores}
    legend = []
    for index, (name, (colour, width)) in enumerate({**keys, "target": ("#000", 2)}.items()):
        x = LEFT + 180 * index
        legend += [box(x, 38, width, 12, colour), text(x + width + 6, 48, name)]

    heading = "Times as fast as torch.distributed.rpc, whose figures include Python"
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 24}" '
        f'viewBox="0 0 {WIDTH} {y + 24}" font-family="sans-serif" font-size="12">'
    )
    return "\n".join([
        opening,
        f"<title>{heading}</title>",
        box(0, 0, WIDTH, y + 24, "#fff"),
        f'<g font-size="15">{text(WIDTH / 2, 22, heading, "middle")}</g>',
        *legend,
        *axis,
        *bars,
        "</svg>",
    ])  # fmt: skip
