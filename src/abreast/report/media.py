"""Images and texts: a card for each name and run, in which radio buttons choose the step."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

from abreast.callbacks.formatting import number
from abreast.callbacks.loggers.media import escaped
from abreast.report.charts import text
from abreast.report.parts import Runs, left_out, run_caption, union
from abreast.report.pictures import Unusable, embed
from abreast.report.reading import Picture, RunLog, Text
from abreast.storage.paths import each

T = TypeVar("T")

MAX_NAMES = 24  # of images, and of texts, in one run
MAX_STEPS = 8  # of one name
PICTURE_BYTES, ALL_PICTURES_BYTES = 300_000, 24_000_000


def images(runs: Runs) -> list[str]:
    found = [log.images for log in runs.values()]
    count = sum(min(len(by_step), MAX_STEPS) for named in found for by_step in list(named.values())[:MAX_NAMES])
    room = min(PICTURE_BYTES, ALL_PICTURES_BYTES // max(count, 1))
    return _cards(runs, "images", found, lambda log, picture: _picture(log, picture, room))


def texts(runs: Runs) -> list[str]:
    return _cards(runs, "texts", [log.texts for log in runs.values()], lambda _, entry: _text(entry))


def _cards(runs: Runs, what: str, found: list[dict[str, dict[int, T]]], show: Callable[[RunLog, T], str]) -> list[str]:
    """The cards of one name stand side by side, so that runs can be compared."""
    chosen = [list(named)[:MAX_NAMES] for named in found]
    cards: list[str] = []
    for title in union(chosen):
        for index, (name, log) in enumerate(runs.items()):
            if title in chosen[index]:
                by_step = found[index][title]
                note = f"{MAX_STEPS} of {len(by_step):,} steps" if len(by_step) > MAX_STEPS else ""
                body = run_caption(runs, name, text(title), note) + _steps(f"{what}{len(cards)}", log, by_step, show)
                cards.append(f'<figure class="card r{index} c{index % 8}">{body}</figure>')
    return cards + left_out(sum(map(len, found)) - len(cards), f"names of {what}")


def _steps(group: str, log: RunLog, by_step: Mapping[int, T], show: Callable[[RunLog, T], str]) -> str:
    """The first step, the last, and others evenly between them. The last is shown at first."""
    every = sorted(by_step)
    steps = sorted({every[place * (len(every) - 1) // (MAX_STEPS - 1)] for place in range(MAX_STEPS)})
    frames = "".join(
        f'<label><input type="radio" name="{group}"{" checked" if step == steps[-1] else ""}>{step:,}</label>'
        f"<div>{frame}</div>"
        for step, frame in zip(steps, each(lambda step: show(log, by_step[step]), steps), strict=True)
    )
    return f'<div class="steps"><small>step</small>{frames}</div>'


def _picture(log: RunLog, picture: Picture, room: int) -> str:
    try:
        address, width, height, reduced = embed(log.path.parent, picture.file, room)
    except Unusable as error:
        return f'<p class="note warn">{text(error)}</p>'
    notes = [f"{width:,} by {height:,} pixels" + (f", reduced from {text(picture.file)}" if reduced else "")]
    if picture.scale not in ((0, 1), (0, 255)):
        notes.append(f"black is {number(picture.scale[0])} and white is {number(picture.scale[1])}")
    if picture.non_finite:
        notes.append(f"<em>{picture.non_finite:,} not finite</em>")
    style = ' class="small"' if max(width, height) < 300 else ""
    return f'<img src="{address}" alt=""{style}><p class="note">{"; ".join(notes)}</p>'


def _text(entry: Text) -> str:
    rest = "".join(left_out(entry.length - len(entry.beginning), "characters"))
    return f"<pre>\n{escaped(entry.beginning)}</pre>{rest}"  # a browser drops the first newline
