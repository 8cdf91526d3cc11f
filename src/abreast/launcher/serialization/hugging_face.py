"""What a transformers model keeps outside itself, so that its pickle lacks it.

Its constructor registers which outputs its class can record. Without that entry a model in a worker returns no hidden
states, attentions or router logits, and a mixture of experts silently trains without its router loss.
"""

from __future__ import annotations

import importlib
import sys
from typing import Any

from torch import nn

MODELS, REGISTRY = "transformers.modeling_utils", "_CAN_RECORD_REGISTRY"
CAPTURING, COLLECTOR = "transformers.utils.output_capturing", "_active_collector"


def reduction(obj: Any) -> tuple[Any, ...] | None:
    """For a model, and for the global that its recording hooks refer to once it has run."""
    if MODELS not in sys.modules:
        return None
    if obj is not None and obj is getattr(sys.modules.get(CAPTURING), COLLECTOR, None):
        return _collector, ()
    if issubclass(type(obj), nn.Module):
        registry = getattr(sys.modules[MODELS], REGISTRY, {})
        if recordable := dict.get(registry, str(type(obj))):
            return object.__new__, (type(obj),), (obj.__getstate__(), recordable), None, None, _restore
    return None


def _collector() -> Any:
    return getattr(importlib.import_module(CAPTURING), COLLECTOR)


def _restore(model: nn.Module, saved: tuple[dict[str, Any], Any]) -> None:
    state, recordable = saved
    model.__setstate__(state)
    dict.setdefault(getattr(importlib.import_module(MODELS), REGISTRY), str(type(model)), recordable)
