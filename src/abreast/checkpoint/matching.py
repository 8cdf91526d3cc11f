"""Checks a checkpoint's weights against the model's state dict."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from abreast.errors import CheckpointError

MAX_SHOWN = 5


def check_same_model(saved_weights: Mapping[str, Any], model_weights: Mapping[str, Any]) -> None:
    """Raises an error that names the keys, shapes and dtypes that differ. A lazy parameter matches any shape."""
    pairs = [
        (key, saved, model_weights[key])
        for key, saved in saved_weights.items()
        if _has_shape(key, saved) and _has_shape(key, model_weights.get(key))
    ]
    differences = {
        "Only in the checkpoint": [key for key in saved_weights if key not in model_weights],
        "Only in the model": [key for key in model_weights if key not in saved_weights],
        "Of another shape": [
            f"{key} is {tuple(saved.shape)} in the checkpoint and {tuple(own.shape)} in the model"
            for key, saved, own in pairs
            if saved.shape != own.shape and not _resizes_itself(own)
        ],
        "Of another dtype": [
            f"{key} is {saved.dtype} in the checkpoint and {own.dtype} in the model"
            for key, saved, own in pairs
            if saved.dtype != own.dtype
        ],
    }
    if lines := [f"  {kind}: {first_few(found)}" for kind, found in differences.items() if found]:
        remedy = "Build the model as it was, or start a new run in another run_dir."
        raise CheckpointError("\n".join(["The checkpoint is of another model.", *lines, remedy]))


def _has_shape(key: str, value: Any) -> bool:
    return isinstance(value, Tensor) and not is_lazy(value) and not key.endswith("_extra_state")


def _resizes_itself(own: Tensor) -> bool:
    # An empty buffer is a placeholder, as in a quantization observer, that its module sizes when it loads.
    return own.shape == (0,)


def first_few(found: list[str]) -> str:
    return "; ".join(found[:MAX_SHOWN]) + (f"; and {len(found) - MAX_SHOWN} more" if len(found) > MAX_SHOWN else "")
