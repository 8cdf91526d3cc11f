"""Taking the caller's objects back to where they were, if a hand-back fails halfway."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from abreast.handback.changes import differences, walk_model, walk_state
from abreast.handback.graph import Graph, Part, contents, write
from abreast.optim.wrappers import layers_of
from abreast.placement import overwrite
from abreast.state import TrainState

IN_MEMORY = 1 << 24
"""More bytes than these are set aside in a file, so that the undo holds no second model."""


class Undo:
    """It notes references and shallow copies. Values are kept only of the tensors that `keep_values` is given."""

    def __init__(self, state: TrainState, roots: Mapping[str, Any]) -> None:
        self._graph = graph = Graph(roots, state.module if state.attached else None, hashes=False)
        walk_state(graph, [id(part) for data in roots["data"].values() for part in (data, getattr(data, "dataset", 0))])
        walk_model(graph)
        self._contents: list[tuple[Any, Part, Any, Any]] = []
        for optimizer in state.optimizers.values() if state.attached else ():
            for layer in layers_of(optimizer):
                self.note(layer, "attributes")
            self.note(optimizer.param_groups, "sequence")
            for table in (optimizer.state, *optimizer.param_groups):
                self.note(table, "mapping")
        tensors = [*state.named_parameters().values(), *state.module.buffers()] if state.attached else []
        self.model_tensors = [tensor for tensor in tensors if not (is_lazy(tensor) or tensor.is_meta)]
        self._data = [(tensor, tensor.data, tensor.requires_grad) for tensor in self.model_tensors]
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
        self._kept: list[Any] = []

    def note(self, value: Any, part: Part, keys: Any = ()) -> None:
        if part != "mapping" or isinstance(value, dict):
            self._contents.append((value, part, contents(value, part, keys), keys))

    def arrays_of(self, owners: Iterable[Any]) -> list[Any]:
        ids = set(map(id, owners))
        arrays = (node for node in self._graph.nodes if node.part == "array")
        return [node.value for node in arrays if any(id(each.value) in ids for each in node.ancestry())]

    def keep_values(self, arrays: Iterable[Any]) -> None:
        with suppress(OSError):  # a full disk must not lose a hand-back that would succeed
            for array in arrays:
                with suppress(TypeError, ValueError, RuntimeError):  # a kind of tensor that has no plain bytes
                    place = self._file.tell()
                    self._file.write(_bytes(array).data)
                    self._kept.append((array.data if isinstance(array, Tensor) else array, place))

    @torch.no_grad()
    def restore(self) -> None:
        for value, part, before, keys in reversed(self._contents):
            write(value, part, before, keys)
        for node in self._graph.nodes:
            if node.before is not None and differences(node, node.before, node.read()):
                write(node.value, node.part, node.before, node.keys)
        for tensor, data, trains in self._data:
            with suppress(RuntimeError):
                tensor.data = data
                tensor.requires_grad_(trains)
        for array, place in self._kept:
            self._file.seek(place)
            saved = np.frombuffer(bytearray(self._file.read(array.nbytes)), np.uint8)
            if isinstance(array, Tensor) and array.numel():
                overwrite(array, torch.from_numpy(saved).view(array.dtype).view(array.shape))
            elif isinstance(array, np.ndarray) and array.flags.writeable:
                array[...] = saved.view(array.dtype).reshape(array.shape)

    def close(self) -> None:
        self._file.close()


def _bytes(array: Any) -> Any:
    if isinstance(array, Tensor):
        return array.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
