"""Line charts as SVG. Their size does not depend on the length of a curve."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import numpy as np

from abreast.callbacks.formatting import number, printable, short
from abreast.report.reading import Curve

WIDTH, HEIGHT = 360, 180
LEFT, RIGHT, TOP, BOTTOM = 46, 348, 8, 158
POINTS = 150
DOTS = 30  # a curve this short shows each value


def text(value: object) -> str:
    """Escapes and truncates a value for HTML. All text from a log must pass through here."""
    plain = printable(value)
    return escape(plain if len(plain) <= 400 else plain[:400] + "...")


@dataclass
class Line:
    label: str
    curve: Curve
    classes: str
    """CSS classes for its run, colour and dash style."""
    marks: Sequence[tuple[int, str]] = ()
    """Events to show on the step axis."""


def chart(title: str, lines: list[Line], *, logarithmic: bool = True) -> str:
    """The scale is logarithmic where that is allowed and the values are positive and span a factor of 300."""
    downsampled = [downsample(line.curve) for line in lines]
    drawn = np.hstack(downsampled)
    low, high = (float(drawn[2].min()), float(drawn[3].max())) if drawn.size else (0.0, 1.0)
    logarithmic = logarithmic and low > 0 and high > 300 * low
    if logarithmic:
        low, high = math.log10(low), math.log10(high)
    flat = high - low <= abs(high) * 1e-9
    margin = max(abs(high) * 0.1 or 1 if flat else (high - low) * 0.05, 1e-300)
    low, high = low - margin, high + margin
    last = max(1, *(int(np.max(line.curve.steps)) for line in lines))

    def x(step: float) -> str:
        return f"{LEFT + (RIGHT - LEFT) * step / last:.1f}"

    def y(level: float) -> str:
        return f"{BOTTOM - (BOTTOM - TOP) * (level - low) / (high - low):.1f}"

    def path(steps: np.ndarray, values: np.ndarray) -> str:
        levels = np.log10(values) if logarithmic else values
        return " ".join(f"{x(step)},{y(level)}" for step, level in zip(steps, levels, strict=True))

    parts = []
    for level in _ticks(low, high, whole=logarithmic):
        label = _label(level) if not logarithmic else _label(10**level) if abs(level) < 5 else f"1e{level:.0f}"
        parts.append(f'<path class="grid" d="M{LEFT} {y(level)}H{RIGHT}"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y(level)}" dy="3.5" text-anchor="end">{label}</text>')
    parts.append(f'<path class="axis" d="M{LEFT} {BOTTOM}H{RIGHT}"/>')
    for step in _ticks(0, last, whole=True):
        label = short(step) if step else "step 0"
        parts.append(f'<text x="{x(step)}" y="{HEIGHT - 6}" text-anchor="middle">{label}</text>')
    for line, (steps, means, lows, highs) in zip(lines, downsampled, strict=True):
        parts.append(f'<g class="{line.classes}">')
        if len(line.curve.steps) > POINTS:
            parts.append(f'<polygon points="{path(steps, lows)} {path(steps[::-1], highs[::-1])}"/>')
        parts.append(f'<polyline points="{path(steps, means)}"/>')
        for step, mean in zip(steps, means, strict=True) if len(steps) <= DOTS else ():
            at = f'cx="{x(step)}" cy="{y(math.log10(mean) if logarithmic else mean)}"'
            parts.append(f'<circle {at} r="2"><title>step {step:,.0f}: {mean:.6g}</title></circle>')
        for step, name in line.marks:
            tip = f"<title>step {step:,}: {text(name)}</title>"
            parts.append(f'<path class="mark" d="M{x(min(step, last))} {BOTTOM - 7}l4 7h-8z">{tip}</path>')
        parts.append("</g>")
    scale = "<small>log scale</small>" if logarithmic else ""
    return (
        f'<figure class="card"><figcaption>{text(title)}{scale}</figcaption>'
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{text(title)}">{"".join(parts)}</svg>'
        f'<ul class="legend">{"".join(map(_legend, lines))}</ul></figure>'
    )


def downsample(curve: Curve) -> np.ndarray:
    """Rows of step, mean, minimum and maximum over at most POINTS buckets, so that no spike is lost."""
    steps, values = np.asarray(curve.steps, dtype=float), np.asarray(curve.values)
    finite = np.isfinite(values)
    steps, values = steps[finite], values[finite].clip(-1e290, 1e290)  # so that sums cannot overflow
    if len(values) <= POINTS:
        return np.array([steps, values, values, values])
    starts = np.arange(POINTS) * len(values) // POINTS
    sizes = np.diff(starts, append=len(values))
    means = [np.add.reduceat(row, starts) / sizes for row in (steps, values)]
    return np.array([*means, np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)])


def _ticks(low: float, high: float, whole: bool) -> list[float]:
    rough = max((high - low) / 6, 1 if whole else 0)
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough * 0.999)
    return [index * gap for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _label(value: float) -> str:
    if value and not 1e-3 <= abs(value) < 1e5:
        digits, exponent = f"{value:.3e}".split("e")
        return f"{float(digits):g}e{int(exponent)}"
    return f"{value:.6g}"


def _legend(line: Line) -> str:
    lost = len(line.curve.values) - np.count_nonzero(np.isfinite(line.curve.values))
    note = f"<em>{lost:,} not finite</em>" if lost else ""
    return f'<li class="{line.classes}"><i></i>{text(line.label)}<b>{number(line.curve.values[-1])}</b>{note}</li>'
