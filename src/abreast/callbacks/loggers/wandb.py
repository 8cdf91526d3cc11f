"""A run in Weights & Biases."""

from __future__ import annotations

import json
import os
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from typing import Any

from abreast.callbacks.base import Logger, Record
from abreast.callbacks.formatting import printable
from abreast.callbacks.loggers.media import escaped, media_kind, pil_image_of, safe_path
from abreast.callbacks.loggers.scalars import scalars, unsent
from abreast.callbacks.loggers.uploads import Uploads
from abreast.history import require
from abreast.storage.mirror import Mirror, complete_uploads
from abreast.storage.paths import as_location, is_bucket, names

STATE = "wandb-run.json"


class WandbLogger(Logger):
    """Logs scalars, histograms, images, texts and hyperparameters to Weights & Biases. Needs the package `wandb`.

    The run is offline unless `mode` or WANDB_MODE says otherwise. A resumed fit keeps the run's id, so `wandb sync`
    joins its parts.

    Args:
        project: The W&B project.
        **options: Passed to `wandb.init`.
    """

    def __init__(self, project: str | None = None, **options: Any) -> None:
        require("wandb", "wandb", "WandbLogger")
        self._options = {"project": project, **options}
        self._state: dict[str, Any] = {"id": None, "sent": {}}
        self._run: Any = None
        self._uploads = ExitStack()

    def open(self, start: Record) -> None:
        import wandb

        run_dir = None if start["run_dir"] is None else as_location(start["run_dir"])
        bucket, self._uploads = run_dir if run_dir and is_bucket(run_dir) else None, ExitStack()
        self._mirror = bucket and self._uploads.enter_context(closing(Mirror(bucket / STATE)))
        folder = run_dir if isinstance(run_dir, Path) and not bucket else None
        self._state_file = self._mirror.path if self._mirror else folder and folder / STATE
        if not (start["step"] or start["restarted"]):
            self._state = {"id": None, "sent": {}}
        elif self._state_file and self._state_file.is_file():
            self._state = json.loads(self._state_file.read_bytes())
        mode = os.environ.get("WANDB_MODE", "offline")
        options: dict[str, Any] = {
            "mode": mode,
            "dir": folder,
            "name": run_dir and run_dir.name,
            "reinit": "create_new",
        }
        options |= self._options
        if self._state["id"] is not None:
            options.setdefault("id", self._state["id"])
            if not options.keys() & {"fork_from", "resume_from"}:  # else `wandb sync` would replace the earlier parts
                options.setdefault("resume", "allow")
        self._run = wandb.init(**options)
        self._media_uploads: Uploads | None = None
        self._state["id"] = self._run.id
        if bucket and self._run.offline:  # W&B writes to its default folder, which may not outlive the machine
            for earlier in names(bucket / "wandb"):
                complete_uploads(bucket / "wandb" / earlier)
            file = Path(self._run.settings.sync_file)
            self._uploads.enter_context(closing(Mirror(bucket / "wandb" / file.parent.name / file.name, file)))
            media = Uploads(Path(self._run.dir), bucket / "wandb" / file.parent.name / Path(self._run.dir).name)
            self._media_uploads = self._uploads.enter_context(closing(media))
        self._rows: dict[int, dict[str, Any]] = {}
        self._exit_code = 1
        self._save_state()

    def log(self, record: Record) -> None:
        import wandb

        if record["kind"] == "end":
            self._exit_code = int(record["status"] == "interrupted")
        values: dict[str, Any] = {printable(name): value for name, value in scalars(record).items()}
        if record["kind"] == "histogram":
            values[printable(record["name"])] = wandb.Histogram(np_histogram=(record["counts"], record["edges"]))
        elif (kind := media_kind(record)) == "image":  # W&B makes a file's name of the key
            image = wandb.Image(pil_image_of(record), caption=printable(record["name"]))
            values[f"image/{safe_path(record['name'])}"] = image
        elif kind == "text":
            values[f"text/{safe_path(record['name'])}"] = wandb.Html(_page(record["text"]), inject=False)
        elif kind == "hyperparameters":
            config = {printable(name): _inert(value) for name, value in record["params"].items()}
            self._run.config.update(config, allow_val_change=True)
        if fresh := unsent(values, record["step"], self._state["sent"]):
            self._rows.setdefault(record["step"], {}).update(fresh)

    def flush(self) -> None:
        rows, self._rows = self._rows, {}
        if rows:
            self._save_state()  # first, so that a kill between the two repeats no step
        for step, row in rows.items():
            self._run.log(row, step=step)
            if self._media_uploads:  # `wandb sync` needs the files that the row names
                for media in (value for value in row.values() if hasattr(value, "bind_to_run") and value.is_bound()):
                    self._media_uploads.add(Path(media.to_json(self._run)["path"]).as_posix())

    def _save_state(self) -> None:
        if self._state_file:
            temporary = self._state_file.with_name(f".{self._state_file.name}.new")
            temporary.write_text(json.dumps(self._state), "utf-8")
            with self._mirror.rewriting() if self._mirror else nullcontext():
                temporary.replace(self._state_file)

    def close(self) -> None:
        run, self._run = self._run, None
        with self._uploads:
            if run is not None:
                run.finish(exit_code=self._exit_code)


def _page(text: str) -> str:
    return f'<!doctype html><meta charset="utf-8"><pre style="white-space:pre-wrap">\n{escaped(text)}</pre>'


def _inert(value: object) -> object:
    """W&B would take such text for the address of an artifact, and fetch it."""
    return repr(value) if isinstance(value, str) and value.startswith("wandb-artifact://") else value
