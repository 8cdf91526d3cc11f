"""The three places that progress is shown in. Each takes lines that stay, and a status that the next replaces."""

from __future__ import annotations

import os
import sys
from collections import deque
from dataclasses import dataclass
from typing import Any, TextIO
from unicodedata import east_asian_width

GAP = "  "


@dataclass
class Status:
    head: str
    fraction: float | None
    fields: list[tuple[int, str]]
    """Each with its rank: where room is short, the highest ranks go first."""

    def text(self) -> str:
        return GAP.join(field for _, field in self.fields)


class LogFile:
    """Plain lines, for a pipe or a cluster's output file."""

    refresh = 30.0
    """Seconds between two statuses."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self._pending = ""

    def line(self, text: str, dim: bool = False) -> None:
        self._pending += text + "\n"

    def draw(self, status: Status | None) -> None:
        if status is not None:
            self.line(status.head + GAP + status.text())
        self._write(self._pending)

    def _write(self, text: str) -> None:
        self._pending = ""
        if text and self._stream is not None:
            self._stream.write(text)
            self._stream.flush()


class Terminal(LogFile):
    """Lines that scroll, above one line that is redrawn."""

    refresh = 0.1

    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream)
        self._colour = not os.environ.get("NO_COLOR")
        self._done, self._left = "━─" if (stream.encoding or "").lower().startswith("utf") else "#-"
        self._descriptor = stream.fileno()
        self._drawn = False

    def line(self, text: str, dim: bool = False) -> None:
        super().line(self._paint(text, "2") if dim else text)

    def draw(self, status: Status | None) -> None:
        erase = "\r\x1b[K" if self._drawn else ""
        self._drawn = status is not None
        self._write(erase + self._pending + ("" if status is None else self._fit(status)))

    def _fit(self, status: Status) -> str:
        """A line that wrapped could not be erased, so it must fit."""
        room = (os.get_terminal_size(self._descriptor).columns or 80) - 1
        rest = Status(status.head, status.fraction, list(status.fields))
        while rest.fields and _width(rest.head + GAP + rest.text()) > room:
            rest.fields.remove(max(reversed(rest.fields), key=lambda field: field[0]))
        if not rest.fields:
            return rest.head[:room]
        # The bar's length goes in strides, or it would twitch with the length of each number.
        length = min(24, (room - _width(rest.head + GAP + rest.text() + GAP)) // 8 * 8)
        parts = [self._paint(rest.head, "1"), rest.text()]
        if rest.fraction is not None and length > 0:
            done = round(length * rest.fraction)
            parts.insert(1, self._paint(self._done * done, "36") + self._paint(self._left * (length - done), "2"))
        return GAP.join(parts)

    def _paint(self, text: str, code: str) -> str:
        return f"\x1b[{code}m{text}\x1b[0m" if self._colour else text


def _width(text: str) -> int:
    return len(text) if text.isascii() else sum(2 if east_asian_width(c) in "WF" else 1 for c in text)


class Notebook:
    """One output of the cell, updated in place: the first line, the newest lines and the status."""

    refresh = 0.25
    LINES = 20

    def __init__(self) -> None:
        self._first: list[tuple[str, bool]] = []
        self._newest: deque[tuple[str, bool]] = deque(maxlen=self.LINES)
        self._handle: Any = None

    def line(self, text: str, dim: bool = False) -> None:
        if len(self._newest) == self.LINES:
            self._first[1:] = [("...", True)]
        (self._newest if self._first else self._first).append((text, dim))

    def draw(self, status: Status | None) -> None:
        from html import escape

        from IPython.display import display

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


def choose_screen() -> LogFile | Notebook:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if getattr(shell, "kernel", None) is not None:
        return Notebook()
    stream = sys.stderr  # standard output is left to the user's own results
    if stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb":
        return Terminal(stream)
    return LogFile(stream)
