"""The best checkpoint of a run that ends in mid-epoch. Rank 0 calls these while no checkpoint is being written.

Such a run's last row may be its best. If the run goes on, the row is dropped, and `best` must be again what it was.
So the checkpoint that it replaces is kept until then.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from abreast.checkpoint.manifest import MANIFEST, TREE, Damaged, Manifest, read_manifest, step_name
from abreast.checkpoint.store import BEST, Store
from abreast.storage.paths import Location, remove_folder

BEFORE_PAUSE = ".best-before-pause"

Rows = Sequence[Mapping[str, Any]]


class Review(NamedTuple):
    """What became of `checkpoints/best`. It is "provisional" while its row may yet be dropped."""

    outcome: Literal["unchanged", "provisional", "restored", "removed", "lost"]
    lost: tuple[dict[str, Any], int] | None = None
    """The score and the step that it should have, if no checkpoint has them any more."""


def keep_best(folder: Store) -> None:
    """Before a pause's row replaces it."""
    _discard(folder)
    if best := folder.whole().get(BEST):
        folder.duplicate(best, folder.path / BEFORE_PAUSE)


def review_best(folder: Store, rows: Rows, provisional: bool) -> Review:
    """Takes back a best whose row is not among `rows`. With `provisional`, the last of them is that of a pause.

    It goes only by what is in the folder, so the next job completes it after a crash.
    """
    best, kept = folder.whole().get(BEST), folder.path / BEFORE_PAUSE
    pause = _manifest(best) if best and _has_provisional_row(best) else None
    if pause and provisional and _is_of(pause, rows[-1:]):
        return Review("provisional")
    dropped = pause if pause and not _is_of(pause, rows) else None
    review = Review("unchanged")
    if (dropped or not best) and _is_of(_manifest(kept), rows):
        folder.restore(kept, BEST)
        review = Review("restored")
    elif dropped:
        review = _replace_from_history(folder, dropped["score"], rows[:-1] if provisional else rows)
    _discard(folder)
    return review


def _replace_from_history(folder: Store, score: Mapping[str, Any], rows: Rows) -> Review:
    """Nothing was kept: there was no best before, or an earlier version of abreast made the pause."""
    metric, choose = score["metric"], min if score["mode"] == "min" else max
    scored = [row for row in rows if math.isfinite(row.get(metric, math.nan))]
    if not scored:
        folder.remove(folder.checkpoints / BEST)
        return Review("removed")
    row = choose(scored, key=lambda row: row[metric])
    wanted, source = {**score, "value": row[metric]}, folder.checkpoints / step_name(row["step"])
    if (_manifest(source) or {}).get("score") != wanted:
        return Review("lost", (wanted, row["step"]))
    folder.restore(source, BEST)
    return Review("restored")


def _manifest(path: Location) -> Manifest | None:
    """That of a whole checkpoint with a score."""
    with suppress(Damaged):
        if (manifest := read_manifest(path)).get("score"):
            return manifest
    return None


def _has_provisional_row(path: Location) -> bool:
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError, RecursionError):  # damage is reported elsewhere
        return json.loads((path / TREE).read_bytes())["state"]["provisional"] is True
    return False


def _is_of(manifest: Manifest | None, rows: Rows) -> bool:
    """Whether the checkpoint's score is that of one of these rows."""
    if manifest is None:
        return False
    score = manifest["score"]
    return any(row["step"] == manifest["step"] and row.get(score["metric"]) == score["value"] for row in rows)


def _discard(folder: Store) -> None:
    (folder.path / BEFORE_PAUSE / MANIFEST).unlink(missing_ok=True)
    remove_folder(folder.path / BEFORE_PAUSE)
