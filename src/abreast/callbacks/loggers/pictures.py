"""The PNG files beside a JSON Lines log, which keep its lines short. docs/log-format.md defines their names."""

from __future__ import annotations

import re
import shutil
import tempfile
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import cast

from abreast.callbacks.base import Record
from abreast.callbacks.loggers.media import digest, png_of
from abreast.callbacks.loggers.uploads import Uploads
from abreast.errors import AbreastWarning
from abreast.storage.paths import Content, Location, each, write

FILE_NAME = re.compile(r"images/[A-Za-z0-9_]{1,40}-[0-9]{8,20}-(?P<digest>[0-9a-f]{16})\.png")
"""Anyone can edit a log, so no file of another name is ever read or deleted."""


class Pictures:
    """The pictures of the log in `folder`. With no folder they are not kept."""

    def __init__(self, folder: Location | None, in_bucket: bool) -> None:
        self._folder, self._in_bucket = folder, in_bucket
        self._uploads: Uploads | None = None
        self._has_failed = False

    def save(self, record: Record) -> Record:
        """Writes the picture of an "image" record. Returns the record with the `file` in place of its `png`."""
        data, label = png_of(record), re.sub(r"[^A-Za-z0-9]+", "_", record["name"])[:40] or "_"
        name = f"images/{label}-{record['step']:08}-{digest(data)}.png"
        saved = self._folder is not None and self._write(self._folder, name, data)
        return {key: value for key, value in record.items() if key != "png"} | {"file": name if saved else None}

    def _write(self, folder: Location, name: str, data: bytes) -> bool:
        try:
            if self._in_bucket and self._uploads is None:
                self._uploads = Uploads(Path(tempfile.mkdtemp(prefix="abreast-images-")), folder)
            write(cast(Path, self._uploads.folder if self._uploads else folder) / name, Content.of(data), sync=False)
        except OSError as error:  # the rest of the log is worth more than a picture
            if not self._has_failed:
                text = f"A picture could not be saved in {folder / 'images'} ({error}). The log goes on without it."
                warnings.warn(text, AbreastWarning, stacklevel=2)
            self._has_failed = True
            return False
        if self._uploads:
            self._uploads.add(name)
        return True

    def remove(self, names: Iterable[object]) -> None:
        if (folder := self._folder) is not None:
            ours = [name for name in names if isinstance(name, str) and FILE_NAME.fullmatch(name)]
            with suppress(OSError):  # a picture that is left over does no harm
                each(lambda name: (folder / name).unlink(missing_ok=True), ours)

    def close(self) -> None:
        uploads, self._uploads = self._uploads, None
        if uploads:
            uploads.close()
            shutil.rmtree(uploads.folder, ignore_errors=True)
