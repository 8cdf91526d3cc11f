"""Turns what `run.log_image` and `run.log_text` are given into the fields of a record."""

from __future__ import annotations

import base64
import io
import math
import sys
from typing import Any

import numpy as np

from abreast.history import require

MAX_NAME = 200
MAX_TEXT = 100_000
MAX_PIXELS = 4096 * 4096
MAX_BATCH = 1024
CHANNELS = (1, 3, 4)
GAP = 2  # white pixels between the images of a grid


def text_fields(name: str, text: str) -> dict[str, Any]:
    name = _checked_name(name, "log_text")
    if not isinstance(text, str):
        raise TypeError(f"The text {name!r} must be a str, not a {type(text).__name__}. Convert it with str().")
    if len(text) > MAX_TEXT:
        raise ValueError(f"The text {name!r} has {len(text):,} characters, and the limit is {MAX_TEXT:,}. Log a part.")
    return {"name": name, "text": as_utf8(text)}


def image_fields(name: str, image: object) -> dict[str, Any]:
    """The picture is a PNG file in base64, so that a record can still be written as JSON."""
    name = _checked_name(name, "log_image")
    require("PIL", "pillow", "run.log_image()")
    from PIL import Image

    try:
        pixels, scale = _to_bytes(_as_batch(image))
    except (TypeError, ValueError) as error:
        error.args = (f"Cannot log the image {name!r}. {error}",)
        raise
    grid, file = _grid(pixels), io.BytesIO()
    Image.fromarray(grid[..., 0] if grid.shape[2] == 1 else grid).save(file, "PNG")
    png = base64.b64encode(file.getvalue()).decode()
    return {"name": name, "width": grid.shape[1], "height": grid.shape[0], **scale, "png": png}


def close_figure(image: object) -> None:
    """pyplot keeps every figure until it is closed, so one for each epoch would fill the memory."""
    if _is(image, "matplotlib.figure", "Figure") and (pyplot := sys.modules.get("matplotlib.pyplot")):
        pyplot.close(image)


def as_utf8(text: str) -> str:
    """Spells out lone surrogates, which no tracker can store."""
    return text.encode(errors="backslashreplace").decode()


def _checked_name(name: object, method: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f'run.{method}() takes a name such as "samples" first, not a {type(name).__name__}.')
    if not 0 < len(name) <= MAX_NAME:
        raise ValueError(f"run.{method}() takes a name of 1 to {MAX_NAME} characters first, not of {len(name):,}.")
    return as_utf8(name)


def _is(value: object, module: str, name: str) -> bool:
    """`isinstance` without importing an optional library."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _as_batch(image: Any) -> np.ndarray:
    """Real numbers in the layout NHWC. The size is checked before anything is drawn or copied."""
    if _is(image, "matplotlib.figure", "Figure"):
        image = _drawn(image)
    if _is(image, "PIL.Image", "Image"):
        _check_size(1, image.height, image.width)
        if image.mode not in ("1", "L", "F") and not image.mode.startswith("I"):
            transparent = "transparency" in image.info or not {"A", "a"}.isdisjoint(image.getbands())
            image = image.convert("RGBA" if transparent and image.mode != "LAB" else "RGB")
    is_tensor = _is(image, "torch", "Tensor")
    if not is_tensor:
        if not hasattr(image, "__array__") and not hasattr(image, "__array_interface__"):
            hint = " Join several images with torch.stack." if isinstance(image, (list, tuple)) else ""
            raise TypeError(
                f"It is a {type(image).__name__}, not a tensor, an array, a PIL image or a matplotlib figure.{hint}"
            )
        image = np.asarray(image)
    shape, channels_first = _layout(tuple(image.shape), channels_first=is_tensor)
    _check_size(shape[0], *(shape[2:] if channels_first else shape[1:3]))
    values = (_from_tensor(image) if is_tensor else image).reshape(shape)
    if values.dtype.kind not in "buif":
        hint = " Log its abs()." if values.dtype.kind == "c" else ""
        raise TypeError(f"Its dtype is {values.dtype}, and pixels are real numbers.{hint}")
    return values.transpose(0, 2, 3, 1) if channels_first else values


def _drawn(figure: Any) -> Any:
    from PIL import Image

    width, height = figure.get_size_inches() * figure.dpi
    _check_size(1, int(height), int(width))
    figure.savefig(file := io.BytesIO(), format="png", dpi="figure")
    return Image.open(file)


def _from_tensor(tensor: Any) -> np.ndarray:
    import torch

    if hasattr(tensor, "full_tensor"):
        raise TypeError("It is a DTensor, of which this rank may hold only a part. Call .full_tensor() on all ranks.")
    if tensor.is_meta:
        raise ValueError('It is on the device "meta", so it has no values.')
    tensor = tensor.detach().cpu()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    if tensor.is_complex():
        tensor = tensor.to(torch.complex64)
    elif tensor.is_floating_point():  # NumPy has no bfloat16 or float8
        tensor = tensor.double()
    return tensor.numpy(force=True)


def _layout(shape: tuple[int, ...], channels_first: bool) -> tuple[tuple[int, ...], bool]:
    """The shape as a batch, and whether that is NCHW. `channels_first` decides where both ends could be channels."""
    if len(shape) == 2:
        return (1, 1, *shape), True
    if len(shape) in (3, 4):
        first, last = shape[-3] in CHANNELS, shape[-1] in CHANNELS
        if first or last:
            return (1, *shape)[-4:], first and (channels_first or not last)
    hint = " For a batch of grey images, pass images[:, None]." if len(shape) == 3 else ""
    raise ValueError(f"Its shape is {shape}, not HW, CHW, HWC, NCHW or NHWC with 1, 3 or 4 channels.{hint}")


def _grid_shape(count: int, height: int, width: int) -> tuple[int, int, int]:
    """The columns of a grid that is about square, and its height and width in pixels."""
    columns = math.ceil(math.sqrt(count))
    return columns, math.ceil(count / columns) * (height + GAP) - GAP, columns * (width + GAP) - GAP


def _check_size(count: int, height: int, width: int) -> None:
    if not (count and height and width):
        raise ValueError("It is empty.")
    if count > MAX_BATCH:
        raise ValueError(f"It is a batch of {count:,} images, and the limit is {MAX_BATCH:,}. Log a part of it.")
    _, height, width = _grid_shape(count, height, width)
    if height * width > MAX_PIXELS:
        raise ValueError(
            f"It would be {width:,} by {height:,} pixels, and the limit is {MAX_PIXELS:,} in all. "
            "Log fewer or smaller images."
        )


def _to_bytes(values: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
    """The pixels as uint8, and the record's fields that say how they were scaled."""
    if values.dtype == np.uint8:
        return values, {"black": 0, "white": 255, "non_finite": 0}
    pixels, black, white = _scaled(values[..., :3])
    if values.shape[-1] == 4:  # opacity has a range of its own
        pixels = np.concatenate([pixels, _scaled(values[..., 3:])[0]], axis=-1)
    return pixels, {"black": black, "white": white, "non_finite": values.size - int(np.isfinite(values).sum())}


def _scaled(values: np.ndarray) -> tuple[np.ndarray, float, float]:
    values = values.astype(np.float64)
    finite = np.isfinite(values)
    low, high = float(values.min(where=finite, initial=math.inf)), float(values.max(where=finite, initial=-math.inf))
    if low >= 0 and high <= 1:
        low, high = 0.0, 1.0
    elif low == high:
        low, high = min(low, 0.0), max(high, 0.0)
    largest = max(-low, high)  # dividing by it first keeps the differences from overflowing
    with np.errstate(all="ignore"):
        values /= largest
        values -= low / largest
        values *= 255 / (high / largest - low / largest)
    return np.nan_to_num(values, copy=False).clip(0, 255, out=values).round(out=values).astype(np.uint8), low, high


def _grid(pixels: np.ndarray) -> np.ndarray:
    count, height, width, channels = pixels.shape
    columns, *size = _grid_shape(count, height, width)
    grid = np.full((*size, channels), 255, np.uint8)
    for index, image in enumerate(pixels):
        top, left = index // columns * (height + GAP), index % columns * (width + GAP)
        grid[top : top + height, left : left + width] = image
    return grid[..., :3] if channels == 4 and pixels[..., 3].min() == 255 else grid
