#!/usr/bin/env python3
"""Draws one training step from the timeline of a pipeline, for docs/monitoring.md.

usage: draw_pipeline.py TIMELINE.json > PICTURE.svg
"""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from itertools import pairwise

WIDTH, LEFT, RIGHT, TOP = 860, 70, 20, 56
ROW, BAR = 62, 22
FORWARD = "PipelineStage::run"
COLOURS = {
    "forward": "#2b6cb0",
    "backward": "#dd8a2b",
    "other handlers": "#718096",
    "waiting for backward": "#f3dfc1",
}


@dataclass(frozen=True)
class Slice:
    worker: str
    category: str
    name: str
    begin: float  # In milliseconds.
    end: float
    arrow: int | None

    def kind(self) -> str | None:
        if self.category == "handler":
            return "forward" if self.name.endswith(FORWARD) else "other handlers"
        if self.category == "backward":
            return "waiting for backward" if self.name == "backward" else "backward"
        return None


def read_slices(path: str) -> list[Slice]:
    with open(path, encoding="utf-8") as file:
        events = json.load(file)["traceEvents"]
    workers = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    return [
        Slice(
            workers[e["pid"]],
            e["cat"],
            e["name"],
            e["ts"] / 1000,
            (e["ts"] + e["dur"]) / 1000,
            e.get("bind_id"),
        )
        for e in events
        if e["ph"] == "X"
    ]


def shortest_step(slices: list[Slice]) -> list[Slice]:
    """It is the least disturbed. A step starts with the first forward after a pass."""
    sends = sorted(s.begin for s in slices if s.category == "send" and s.name.endswith(FORWARD))
    ends = sorted(s.end for s in slices if s.kind() == "waiting for backward")
    starts = [min(later) for end in ends if (later := [send for send in sends if send > end])]
    steps = sorted(pairwise(starts), key=lambda step: step[1] - step[0])
    if not steps:
        sys.exit("the timeline has no whole training step")
    begin, end = steps[0]
    return [s for s in slices if begin <= s.begin and s.end < end]


def draw(step: list[Slice]) -> Iterator[str]:
    workers = list(dict.fromkeys(s.worker for s in step))
    begin, end = min(s.begin for s in step), max(s.end for s in step)
    bottom = TOP + ROW * (len(workers) - 1) + BAR + 12

    def x_of(time: float) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * (time - begin) / (end - begin), 1)

    def y_of(worker: str) -> int:
        return TOP + ROW * workers.index(worker)

    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 26}" '
        f'viewBox="0 0 {WIDTH} {bottom + 26}" font-family="sans-serif" font-size="12">'
    )
    yield "<title>One training step of a pipeline</title>"
    yield (
        '<marker id="head" viewBox="0 0 6 6" refX="6" refY="3" markerWidth="7" markerHeight="7" '
        'orient="auto"><path d="M0 0L6 3L0 6z"/></marker>'
    )
    yield '<rect width="100%" height="100%" fill="#fff"/>'
    for index, (name, colour) in enumerate(COLOURS.items()):
        yield f'<rect x="{LEFT + 130 * index}" y="14" width="12" height="12" fill="{colour}"/>'
        yield f'<text x="{LEFT + 130 * index + 18}" y="24">{name}</text>'
    interval = next(m * 10**p for p in range(9) for m in (1, 2, 5) if end - begin < 10 * m * 10**p)
    for tick in range(0, int(end - begin) + 1, interval):
        x = x_of(begin + tick)
        yield f'<path d="M{x} {TOP - 12}V{bottom}" stroke="#ddd"/>'
        yield f'<text x="{x}" y="{bottom + 16}" text-anchor="middle">{tick} ms</text>'
    for worker in workers:
        y = y_of(worker) + BAR // 2 + 4
        yield f'<text x="{LEFT - 10}" y="{y}" text-anchor="end">{escape(worker)}</text>'
    # The longest first, so that none hides another.
    for s in sorted(step, key=lambda s: s.begin - s.end):
        if kind := s.kind():
            yield (
                f'<rect x="{x_of(s.begin)}" y="{y_of(s.worker)}" height="{BAR}" '
                f'width="{max(x_of(s.end) - x_of(s.begin), 1):.1f}" fill="{COLOURS[kind]}" '
                'stroke="#fff" stroke-width="0.6"/>'
            )
    sends = {s.arrow: s for s in step if s.category == "send"}
    for s in step:
        if s.kind() == "forward" and (send := sends.get(s.arrow)):
            yield (
                f'<path d="M{x_of(send.begin)} {y_of(send.worker) + BAR // 2}'
                f'L{x_of(s.begin)} {y_of(s.worker)}" stroke="#000" stroke-width="0.6" '
                'marker-end="url(#head)"/>'
            )
    yield "</svg>"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print("\n".join(draw(shortest_step(read_slices(sys.argv[1])))))
