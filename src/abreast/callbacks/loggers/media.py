"""Shared by the loggers that take images, texts and hyperparameters."""

from __future__ import annotations

import base64
import hashlib
import html
import io
import re
from typing import Any

from abreast.callbacks.base import Record

_FIELDS: dict[str, dict[str, type]] = {
    "image": {"name": str, "png": str, "width": int, "height": int},
    "text": {"name": str, "text": str},
    "hyperparameters": {"params": dict},
}


def media_kind(record: Record) -> str | None:
    """The kind of such a record, else None. A user's `run.emit` may give one of these kinds other fields."""
    fields = _FIELDS.get(record["kind"])
    return record["kind"] if fields and all(isinstance(record.get(key), fields[key]) for key in fields) else None


def png_of(record: Record) -> bytes:
    return base64.b64decode(record["png"])


def pil_image_of(record: Record) -> Any:
    from PIL import Image

    return Image.open(io.BytesIO(png_of(record)), formats=["PNG"])


def safe_path(name: str) -> str:
    """A relative path that stays in its folder on any system. A name that had to change gets a digest to stay apart."""
    parts = [re.sub(r"[^A-Za-z0-9_. -]|^[. ]|[. ]$", "_", part) or "_" for part in name[:100].split("/")]
    path = "/".join(parts)
    return path if path == name else f"{path}-{digest(name.encode(errors='backslashreplace'))[:8]}"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def escaped(text: str) -> str:
    """A text as HTML for a `pre` element. Control characters are spelt out, except for tabs and the ends of lines."""
    invisible = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]"
    return html.escape(re.sub(invisible, lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n")), quote=False)
