"""The history's older rows, which are written once and not with every checkpoint.

They are in parts, each named by its checksum and naming the part before. A checkpoint holds the rows after the newest
part, and its manifest a link to that part. So a save costs the same however long the history is.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from abreast.checkpoint.disk import sync_folder
from abreast.checkpoint.manifest import Manifest, unreadable
from abreast.checkpoint.values import dump_value, load_value
from abreast.storage.paths import Content, Location, each, names, write

ARCHIVE = "history-parts"
FEWEST_VALUES, MOST_VALUES, BYTES_PER_VALUE = 256, 10_000, 100_000
"""How many values of older rows a checkpoint holds itself: so few that they add little to saving its weights."""
MOST_ROWS = 1000  # in a part
_PART = re.compile(r"[0-9a-f]{32}\.safetensors")

Row = Mapping[str, Any]


class Link(TypedDict):
    part: str
    rows: int
    """How many are in that part and those before it."""
    last: str
    """The name that the last of them would have as a part, by which a run knows them for its own."""


def _name_of(data: bytes) -> str:
    return f"{hashlib.sha256(data).hexdigest()[:32]}.safetensors"


class Archive:
    """Goes on from the `link` of an earlier checkpoint, as long as the history starts with its rows."""

    def __init__(self, run_dir: Location, link: Link | None = None) -> None:
        self._folder = run_dir / ARCHIVE
        self._link = link if link and _PART.fullmatch(link["part"]) and (self._folder / link["part"]).exists() else None
        self._last: Row | None = None
        self._unwritten: dict[str, bytes] = {}

    def split(self, history: Sequence[Row], weight_bytes: int) -> tuple[Link | None, list[Row]]:
        """The link and the rows for a checkpoint. The newest row is always among those, since it may still change."""
        if not self._is_start_of(history):
            self._link = None
        rows = list(history[self._link["rows"] if self._link else 0 :])
        if sum(map(len, rows[:-1])) <= min(max(weight_bytes // BYTES_PER_VALUE, FEWEST_VALUES), MOST_VALUES):
            return self._link, rows
        *older, newest = rows
        part = self._link and self._link["part"]
        for start in range(0, len(older), MOST_ROWS):
            data = dump_value({"before": part, "rows": older[start : start + MOST_ROWS]})
            self._unwritten[part := _name_of(data)] = data
        assert part
        self._link, self._last = Link(part=part, rows=len(history) - 1, last=_name_of(dump_value(older[-1]))), older[-1]
        return self._link, [newest]

    def _is_start_of(self, history: Sequence[Row]) -> bool:
        if self._link is None or len(history) <= self._link["rows"]:
            return False
        row = history[self._link["rows"] - 1]
        if row is not self._last and _name_of(dump_value(row)) == self._link["last"]:
            self._last = row
        return row is self._last

    def write(self, sync_folders: bool) -> None:
        """Writes the parts that `split` has made, before a checkpoint that links to them. Any thread may call it."""
        for name, data in list(self._unwritten.items()):
            if _read(self._folder, name) is None:  # else a checkpoint may need it, and a kill would cut it short
                write(self._folder / name, Content.of(data))
                if sync_folders and isinstance(self._folder, Path):
                    sync_folder(self._folder)
            del self._unwritten[name]


def _read(folder: Location, name: str) -> bytes | None:
    with suppress(FileNotFoundError):
        if _name_of(data := (folder / name).read_bytes()) == name:
            return data
    return None


def older_rows(checkpoint: Location, manifest: Manifest) -> tuple[list[Row], str]:
    """The rows before the checkpoint's own, and a warning if some of them are lost."""
    if not (link := manifest.get("history")):
        return [], ""
    folder, groups, name = checkpoint.parent.parent / ARCHIVE, [], link["part"]
    try:
        found = [name for name in names(folder) if _PART.fullmatch(name)]
        parts = dict(zip(found, each(lambda name: _read(folder, name), found), strict=True))
    except OSError as error:
        raise unreadable(checkpoint, error) from error
    while (data := parts.pop(name, None)) is not None:
        part = load_value(data)
        groups.append(part["rows"])
        name = part["before"]
    rows = [row for group in reversed(groups) for row in group]
    if name is None:
        return rows, ""
    return rows, (
        f"The history lacks its first {link['rows'] - len(rows):,} rows, since {folder / name} is missing or damaged. "
        f"Training goes on as it would have. When you copy a checkpoint, copy the run's {ARCHIVE} too."
    )
