"""The three places that progress is shown in. Each takes lines that stay, and a status that the next replaces."""

from __future__ import annotations

import os
import sys
from collections import deque
from dataclasses import dataclass
from typing import Any, TextIO
from unicodedata import east_asian_width

GAP = "  "
Cells = list[tuple[str, str]]


@dataclass
class Status:
    head: str
    fraction: float | None
    fields: list[tuple[int, str]]
    """Each with its priority: where room is short, the highest numbers go first."""

    def text(self) -> str:
        return GAP.join(field for _, field in self.fields)


class Screen:
    live = True
    """Whether a status replaces the one before."""
    refresh: float
    """Seconds between two statuses."""
    HEADER_EVERY = 18  # lines

    def __init__(self) -> None:
        self._lines: list[tuple[str, bool]] = []
        self._widths: dict[str, int] = {}
        self._since_header = 0

    @property
    def has_news(self) -> bool:
        return bool(self._lines)

    def line(self, text: str, dim: bool = False) -> None:
        self._lines.append((text, dim))
        self._since_header += 1

    def row(self, cells: Cells, extras: Cells) -> None:
        """Names and values as a row of a table, with as many of the extras as fit."""
        cells = cells + extras
        widths = {name: max(_width(name), len(value), self._widths.get(name, 7)) for name, value in cells}
        for name, _ in reversed(extras):
            if sum(widths.values()) + len(GAP) * (len(widths) - 1) > self._room():
                widths.pop(name, None)
        if widths != self._widths or self._since_header >= self.HEADER_EVERY:
            self.line(GAP.join(" " * (width - _width(name)) + name for name, width in widths.items()), dim=True)
            self._widths, self._since_header = widths, 0
        self.line(GAP.join(value.rjust(widths[name]) for name, value in cells if name in widths))

    def draw(self, status: Status | None) -> None:
        lines, self._lines = self._lines, []
        self._draw(lines, status)

    def _draw(self, lines: list[tuple[str, bool]], status: Status | None) -> None:
        raise NotImplementedError

    def _room(self) -> int:
        return 120


class LogFile(Screen):
    """Plain lines that each make sense alone, for a pipe or a cluster's output file."""

    live, refresh = False, 30.0

    def __init__(self, stream: TextIO | None) -> None:
        super().__init__()
        self._stream = stream

    def row(self, cells: Cells, extras: Cells) -> None:
        self.line(GAP.join(f"{name} {value}" for name, value in cells + extras if value))

    def _draw(self, lines: list[tuple[str, bool]], status: Status | None) -> None:
        if status is not None and not lines:
            lines = [(status.head + GAP + status.text(), False)]
        if self._stream is not None:
            self._stream.write("".join(f"{text}\n" for text, _ in lines))
            self._stream.flush()


class Terminal(Screen):
    """Lines that scroll, above one line that is redrawn."""

    refresh = 0.1

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream = stream
        self._colour = not os.environ.get("NO_COLOR")
        self._done, self._left = ("━", "─") if (stream.encoding or "").lower().startswith("utf") else ("#", "-")
        self._drawn = False

    def _draw(self, lines: list[tuple[str, bool]], status: Status | None) -> None:
        erase = "\r\x1b[K" if self._drawn else ""
        staying = "".join(f"{self._paint(text, '2') if dim else text}\n" for text, dim in lines)
        self._drawn = status is not None
        self._stream.write(erase + staying + ("" if status is None else self._fit(status)))
        self._stream.flush()

    def _room(self) -> int:
        try:
            return (os.get_terminal_size(self._stream.fileno()).columns or 80) - 1
        except (OSError, AttributeError):  # an IDE's console, which only says that it is a terminal
            return 79

    def _fit(self, status: Status) -> str:
        """A line that wrapped could not be erased, so it must fit."""
        room = self._room()
        while status.fields and _width(status.head + GAP + status.text()) > room:
            status.fields.remove(max(reversed(status.fields), key=lambda field: field[0]))
        if not status.fields:
            return status.head[:room]
        # The bar's length goes in strides, or it would twitch with the length of each number.
        length = min(24, (room - _width(status.head + GAP + status.text() + GAP)) // 8 * 8)
        parts = [self._paint(status.head, "1"), status.text()]
        if status.fraction is not None and length > 0:
            done = round(length * status.fraction)
            parts.insert(1, self._paint(self._done * done, "36") + self._paint(self._left * (length - done), "2"))
        return GAP.join(parts)

    def _paint(self, text: str, code: str) -> str:
        return f"\x1b[{code}m{text}\x1b[0m" if self._colour else text


class Notebook(Screen):
    """One output of the cell, updated in place: the first line, the newest lines and the status."""

    refresh = 0.15
    LINES = 30

    def __init__(self) -> None:
        super().__init__()
        self._first: list[tuple[str, bool]] = []
        self._newest: deque[tuple[str, bool]] = deque(maxlen=self.LINES)
        self._handle: Any = None

    def _draw(self, lines: list[tuple[str, bool]], status: Status | None) -> None:
        from html import escape

        from IPython.display import display

        for line in lines:
            if len(self._newest) == self.LINES:
                self._first[1:] = [("...", True)]
            (self._newest if self._first else self._first).append(line)
        lines = [*self._first, *self._newest]
        plain = [text for text, _ in lines]
        rich = [f'<span style="opacity:.65">{escape(text)}</span>' if dim else escape(text) for text, dim in lines]
        if status is not None:
            value = "" if status.fraction is None else f' value="{status.fraction:.3f}"'
            plain.append(status.head + GAP + status.text())
            bar = f"<b>{escape(status.head)}</b>{GAP}<progress{value}></progress>"
            rich.append(bar + GAP + escape(status.text()))
        body = "\n".join(rich)
        bundle = {"text/plain": "\n".join(plain), "text/html": f'<pre style="white-space:pre-wrap">{body}</pre>'}
        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)


def choose_screen() -> Screen:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if getattr(shell, "kernel", None) is not None:
        return Notebook()
    stream = sys.stderr  # standard output is left to the user's own results
    if hasattr(stream, "isatty") and stream.isatty() and os.environ.get("TERM") != "dumb":
        return Terminal(stream)
    return LogFile(stream)


def _width(text: str) -> int:
    return len(text) if text.isascii() else sum(2 if east_asian_width(c) in "WF" else 1 for c in text)
