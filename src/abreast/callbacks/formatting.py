"""Formats numbers, durations and summaries for the progress display and the report."""

from __future__ import annotations

import math

from abreast.callbacks.base import Record

PHASES = ("data", "compute", "exchange", "validation", "saving", "other")


def printable(text: object) -> str:
    """Escapes newlines and other control characters, so that a terminal shows them as text."""
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"


def short(value: float) -> str:
    """Three digits and a suffix: 12.3k."""
    for suffix in ("", "k", "M", "G"):
        if abs(value) < 999.5:
            return f"{value:.3g}{suffix}"
        value /= 1000
    return f"{value:.3g}T"


def clock(seconds: float) -> str:
    minutes, second = divmod(math.ceil(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds * 1000:.0f} ms" if seconds < 0.9995 else f"{seconds:.3g} s"
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes} min {second} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def memory(size: float) -> str:
    return f"{size / 2**20:.0f} MiB" if size < 2**30 else f"{size / 2**30:.1f} GiB"


def shares(seconds: dict[str, float]) -> str:
    total = sum(seconds.values()) or 1.0
    return ", ".join(f"{phase} {value / total:.0%}" for phase, value in seconds.items() if value >= 0.005 * total)


def resources(summary: Record) -> str:
    """Peak memory and the slowest rank."""
    several = len(summary["ranks"]) > 1
    text = f"peak memory{' of a rank' if several else ''}: host {memory(summary['host_memory'])}"
    if summary["device_memory"] is not None:
        text += f", device {memory(summary['device_memory'])}"
    if several:
        text += f"; slowest is rank {summary['slowest_rank']}, by {duration(summary['lag'])}"
    return text
