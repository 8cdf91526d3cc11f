"""Renders the progress display in a terminal, a notebook or a log file.

A renderer gets lines, which stay, and a status, which the next status replaces. In a terminal tqdm draws the status.
"""

from __future__ import annotations

import os
import sys
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TextIO

from tqdm import tqdm
from tqdm.utils import disp_len

if TYPE_CHECKING:
    from IPython.display import DisplayHandle

GAP = "  "
Cells = list[tuple[str, str]]
"""Column names with their formatted values."""


class Line(NamedTuple):
    text: str
    dim: bool = False


@dataclass
class Status:
    title: str
    fraction: float | None
    fields: list[tuple[int, str]]
    """Pairs of priority and text. A narrow terminal drops the highest numbers first."""

    def details(self) -> str:
        return GAP.join(text for _, text in self.fields)

    def text(self) -> str:
        return self.title + GAP + self.details()


class Renderer(ABC):
    live = True
    """Whether a status replaces the one before."""
    refresh_seconds: float
    LINES_PER_HEADER = 18

    def __init__(self) -> None:
        self.pending: list[Line] = []
        self._widths: dict[str, int] = {}
        self._lines_since_header = 0

    def add_line(self, text: str, dim: bool = False) -> None:
        self.pending.append(Line(text, dim))
        self._lines_since_header += 1

    def add_row(self, cells: Cells, optional: Cells) -> None:
        """Adds a table row with as many optional cells as fit, under a new header if the columns have changed."""
        cells, columns = cells + optional, self._columns()
        widths = {name: max(self._widths.get(name) or max(disp_len(name), 7), len(value)) for name, value in cells}
        for name, _ in reversed(optional):
            if sum(widths.values()) + len(GAP) * (len(widths) - 1) > columns:
                widths.pop(name, None)
        if widths != self._widths or self._lines_since_header >= self.LINES_PER_HEADER:
            self.add_line(GAP.join(" " * (width - disp_len(name)) + name for name, width in widths.items()), dim=True)
            self._widths, self._lines_since_header = widths, 0
        self.add_line(GAP.join(value.rjust(widths[name]) for name, value in cells if name in widths))

    def render(self, status: Status | None) -> None:
        """Shows the pending lines, and below them the status."""
        lines, self.pending = self.pending, []
        self._render(lines, status)

    @abstractmethod
    def _render(self, lines: list[Line], status: Status | None) -> None: ...

    def _columns(self) -> int:
        return 120


class PlainRenderer(Renderer):
    """Self-contained lines without control characters, for a pipe or a log file."""

    live, refresh_seconds = False, 30.0

    def __init__(self, stream: TextIO | None) -> None:
        super().__init__()
        self._stream = stream

    def add_row(self, cells: Cells, optional: Cells) -> None:
        self.add_line(GAP.join(f"{name} {value}" for name, value in cells + optional if value))

    def _render(self, lines: list[Line], status: Status | None) -> None:
        if status is not None and not lines:
            lines = [Line(status.text())]
        if self._stream is not None:
            self._stream.write("".join(f"{line.text}\n" for line in lines))
            self._stream.flush()


class TerminalRenderer(Renderer):
    """Lines that scroll, above a tqdm bar.

    It calls tqdm's static methods. A tqdm instance would start a monitor thread and create a multiprocessing lock,
    after which the user's `multiprocessing.set_start_method` fails.
    """

    refresh_seconds = 0.1

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream = stream
        self._colour = not os.environ.get("NO_COLOR")
        self._charset = "─━" if (stream.encoding or "").lower().startswith("utf") else "-#"
        self._redraw = tqdm.status_printer(stream)
        self._has_status = False

    def _render(self, lines: list[Line], status: Status | None) -> None:
        if self._has_status and (lines or status is None):
            self._redraw("")
            self._stream.write("\r")
        self._stream.write("".join(f"\x1b[2m{t}\x1b[0m\n" if dim and self._colour else f"{t}\n" for t, dim in lines))
        self._stream.flush()
        self._has_status = status is not None
        if status is not None:
            self._redraw(self._format(status))

    def _columns(self) -> int:
        try:
            return (os.get_terminal_size(self._stream.fileno()).columns or 80) - 1
        except (OSError, AttributeError):  # an IDE's console that claims to be a terminal
            return 79

    def _format(self, status: Status) -> str:
        """Drops fields until the status fits on one line, since a wrapped line cannot be redrawn."""
        columns = self._columns()
        while status.fields and disp_len(status.text()) > columns:
            status.fields.remove(max(reversed(status.fields), key=lambda field: field[0]))
        # A multiple of 8, so that the bar does not change its length with every number beside it.
        length = min(24, (columns - disp_len(status.text() + GAP)) // 8 * 8)
        bar = f"{{bar:{length}}}{GAP}" if status.fraction is not None and length > 0 else ""
        return tqdm.format_meter(
            status.fraction or 0,
            total=1,
            elapsed=0,
            ncols=columns,
            prefix=status.details(),  # holds the user's names, so it must not be part of the format string
            bar_format=status.title + GAP + bar + "{desc}",
            ascii=self._charset,
            colour="cyan" if self._colour else None,
        )


class NotebookRenderer(Renderer):
    """One cell output, updated in place: the first line, the newest lines and the status.

    `tqdm.notebook` is not used, since it needs ipywidgets and is an output of its own.
    """

    refresh_seconds = 0.15
    MAX_LINES = 30

    def __init__(self) -> None:
        super().__init__()
        self._first: list[Line] = []
        self._newest: deque[Line] = deque(maxlen=self.MAX_LINES)
        self._handle: DisplayHandle | None = None

    def _render(self, lines: list[Line], status: Status | None) -> None:
        from html import escape

        from IPython.display import display

        for line in lines:
            if len(self._newest) == self.MAX_LINES:
                self._first[1:] = [Line("...", dim=True)]
            (self._newest if self._first else self._first).append(line)
        lines = [*self._first, *self._newest]
        plain = [line.text for line in lines]
        html = [f'<span style="opacity:.65">{escape(text)}</span>' if dim else escape(text) for text, dim in lines]
        if status is not None:
            value = "" if status.fraction is None else f' value="{status.fraction:.3f}"'
            plain.append(status.text())
            html.append(
                f"<b>{escape(status.title)}</b>{GAP}<progress{value}></progress>{GAP}{escape(status.details())}"
            )
        body = "\n".join(html)
        bundle = {"text/plain": "\n".join(plain), "text/html": f'<pre style="white-space:pre-wrap">{body}</pre>'}
        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)


def choose_renderer() -> Renderer:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if getattr(shell, "kernel", None) is not None:
        return NotebookRenderer()
    stream = sys.stderr  # standard output is left to the user's own results
    if hasattr(stream, "isatty") and stream.isatty() and os.environ.get("TERM") != "dumb":
        return TerminalRenderer(stream)
    return PlainRenderer(stream)
