"""Reads a picture that a log names, trusting neither the name nor the file, and turns it into a data URL."""

from __future__ import annotations

import base64
import io
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from abreast.callbacks.loggers.media import digest
from abreast.callbacks.loggers.pictures import FILE_NAME
from abreast.media import MAX_PIXELS
from abreast.storage.paths import Location, blocks, size_of

MAX_FILE_BYTES = 5 * MAX_PIXELS  # more than any PNG file of that many pixels needs
LONGEST_SIDE = 1280  # of a picture that is reduced


class Unusable(Exception):
    """The page shows the message in place of the picture."""


def embed(folder: Location, file: str | None, room: int) -> tuple[str, int, int, bool]:
    """A data URL of at most `room` bytes before base64, the picture's width and height, and whether it was reduced."""
    if find_spec("PIL") is None:
        raise Unusable("Pictures need Pillow. Run `pip install pillow`, and make the report again.")
    from PIL import Image

    data, kind = _read(folder, file), "png"
    try:
        image = Image.open(io.BytesIO(data), formats=["PNG"])
        width, height = image.size
        if width * height > MAX_PIXELS:
            raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
        image.load()
        if reduced := len(data) > room:
            data, kind = _reduced(image, room), "jpeg"
    except Exception as error:  # Pillow has many classes for a broken file
        raise Unusable(f"{file} is not a PNG file that abreast wrote ({type(error).__name__}).") from error
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}", width, height, reduced


def _read(folder: Location, file: str | None) -> bytes:
    if file is None:
        raise Unusable("This picture was not saved.")
    if not (name := FILE_NAME.fullmatch(file)):
        raise Unusable(f"The log names {file!r}, which is not one of the run's pictures.")
    path = folder / file
    try:
        if isinstance(path, Path) and not path.resolve().is_relative_to(Path(str(folder)).resolve()):
            raise Unusable(f"{file} is a link that leads out of the run's folder.")
        if not path.is_file():
            raise Unusable(f"{file} is missing.")
        size = size_of(path)
        data = b"".join(blocks(path, size)) if size <= MAX_FILE_BYTES else None
    except (OSError, RuntimeError) as error:  # the second is for a loop of links
        raise Unusable(f"{file} cannot be read ({error}).") from error
    if data is None or digest(data) != name["digest"]:
        raise Unusable(f"{file} is damaged, or was changed after it was logged.")
    return data


def _reduced(image: Any, room: int) -> bytes:
    from PIL import Image

    image, side = image.convert("RGBA"), min(max(image.size), LONGEST_SIDE)
    while True:
        image.thumbnail((side, side))
        opaque = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        opaque.save(file := io.BytesIO(), "JPEG", quality=85)
        if file.tell() <= room or side == 1:
            return file.getvalue()
        side = max(1, int(side * 0.9 * (room / file.tell()) ** 0.5))
