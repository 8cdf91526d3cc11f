"""Finds each tensor of a model on the meta device in the files of `FSDP(weights=...)`."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from abreast._torch import is_persistent, own_buffers, own_parameters
from abreast.checkpoint.manifest import SHARDS, WEIGHTS
from abreast.checkpoint.matching import first_few
from abreast.checkpoint.stored import TensorShards, open_shards
from abreast.errors import SetupError
from abreast.hugging_face import adapter_layers, base_layers, pretrained_models
from abreast.model import Model

Values = Iterator[tuple[Tensor, Tensor | TensorShards]]
LEFTOVERS = (r"inv_freq$", r"position_ids$", r"\.masked_bias$")
"""Buffers that older releases of transformers saved."""
NEW_LAYER = (
    "Check that the model's configuration is that of these weights. Build a layer that is meant to be new, such as a "
    'classifier, outside `torch.device("meta")`: it keeps the values that it has.'
)


class Pretrained:
    """Reads only the files' headers, and raises SetupError unless they fit the model."""

    def __init__(self, model: Model, path: Path) -> None:
        self._path, self._stored = path, _open(path)
        self._sources: dict[str, TensorShards | Tensor] = dict(self._stored)
        """By the model's name for it. What transformers must convert is a meta tensor here."""
        self._made_of = {key: [key] for key in self._stored}
        self._conversions: list[_Conversion] = []
        self._ignored = list(LEFTOVERS)
        names = _names(model)
        for layer, prefix in pretrained_models(model.module):
            known = {
                key.removeprefix(prefix): True for keys in names.values() for key in keys if key.startswith(prefix)
            }
            self._translate(layer, prefix, known)
        self.keys: dict[Tensor, str] = {}
        """The tensors that it has values for."""
        self.unused = set(self._stored)
        self._match(model, names)

    def _translate(self, model: Any, prefix: str, known: Mapping[str, bool]) -> None:
        """Adds the names that `from_pretrained` gives to the files' keys."""
        try:
            from transformers.conversion_mapping import get_model_conversion_mapping
            from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key
        except ImportError:  # before version 5 the keys must be the model's own
            return
        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        conversions: dict[str, _Conversion] = {}
        for key in sorted(self._stored, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, known)
            if name not in known and key in known:
                name, pattern = key, None
            if name in known and pattern is not None:
                rule = next(each for each in converters if pattern in each.source_patterns)
                conversion = conversions.setdefault(name, _Conversion(model, prefix, name, rule))
                conversion.inputs.append((key, pattern, self._stored[key]))
            elif name in known and self._sources.setdefault(prefix + name, self._stored[key]) is self._stored[key]:
                self._made_of[prefix + name] = [key]
        for conversion in conversions.values():
            try:
                shapes = conversion.run(lambda stored: torch.empty(stored.shape, dtype=stored.dtype, device="meta"))
            except (RuntimeError, ValueError) as error:
                raise SetupError(f"{self._path} has misshapen parts of {conversion.name!r}: {error}") from error
            self._sources |= shapes
            self._made_of |= {name: [key for key, *_ in conversion.inputs] for name in shapes}
        self._conversions += conversions.values()
        self._ignored += getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()

    def _match(self, model: Model, names: Mapping[Tensor, list[str]]) -> None:
        adapters = adapter_layers(model.module)
        needed = {
            tensor
            for layer in model.module.modules()
            for name, tensor in (*own_parameters(layer).items(), *own_buffers(layer).items())
            if tensor is not None and layer not in adapters and is_persistent(layer, name)
            # A buffer of a meta layer has values if only the parameters were built on the meta device.
            if tensor.is_meta or (name in own_buffers(layer) and any(p.is_meta for p in layer.parameters(False)))
        }
        problems: dict[str, list[str]] = {"Missing": [], "Of another shape": [], "Quantized": [], "Not tied there": []}
        for tensor, keys in names.items():
            found = [key for key in keys if key in self._sources]
            self.unused -= {stored for key in found for stored in self._made_of[key]}
            if not found:
                if tensor in needed and not keys[0].endswith("num_batches_tracked"):  # torch does without it too
                    problems["Missing"].append(keys[-1])
                continue
            source = self._sources[found[0]]
            if source.shape != tensor.shape:
                if tensor in needed or tensor.is_meta:
                    problems["Of another shape"].append(
                        f"{found[0]} is {tuple(source.shape)} there and {tuple(tensor.shape)} in the model"
                    )
            elif source.dtype != tensor.dtype and _is_wide_float(source.dtype) != _is_wide_float(tensor.dtype):
                problems["Quantized"].append(f"{found[0]} is {source.dtype} there and {tensor.dtype} in the model")
            elif other := next((key for key in found[1:] if _differ(source, self._sources[key])), None):
                problems["Not tied there"].append(f"{found[0]} and {other} differ, but are one tensor in the model")
            elif tensor.is_meta or not isinstance(tensor, nn.Parameter):
                self.keys[tensor] = found[0]
        if lines := [f"  {kind}: {first_few(found)}" for kind, found in problems.items() if found]:
            lines += [f"  Only in the files: {first_few(sorted(self.unused))}"] if self.unused else []
            raise SetupError("\n".join([f"The weights in {self._path} do not fit the model.", *lines, NEW_LAYER]))
        self.unused = {key for key in self.unused if not any(re.search(pattern, key) for pattern in self._ignored)}

    def warning(self) -> str | None:
        if not self.unused:
            return None
        return (
            f"The model has no place for {len(self.unused)} of the weights in {self._path}: "
            f"{first_few(sorted(self.unused))}. That is right for a head that it leaves out. Otherwise check its "
            "configuration."
        )

    def values(self) -> Values:
        """Each tensor with its values. Only what transformers converts is read now, one layer at a time."""
        for tensor, key in self.keys.items():
            if isinstance(source := self._sources[key], TensorShards):
                yield tensor, source.as_dtype(tensor.dtype)
        for conversion in self._conversions:
            converted = conversion.run(TensorShards.full)
            yield from (
                (tensor, converted[key].to(tensor.dtype)) for tensor, key in self.keys.items() if key in converted
            )


class _Conversion:
    """Stored tensors that transformers joins or splits when it loads them, such as a layer's experts."""

    def __init__(self, model: Any, prefix: str, name: str, rule: Any) -> None:
        self.model, self.prefix, self.name, self.rule = model, prefix, name, rule
        self.inputs: list[tuple[str, str, TensorShards]] = []

    def run(self, read: Callable[[TensorShards], Tensor]) -> dict[str, Tensor]:
        rule = copy.deepcopy(self.rule)
        for key, pattern, stored in self.inputs:
            rule.add_tensor(self.name, key, pattern, read(stored))
        results = rule.convert(self.name, model=self.model, config=self.model.config)
        return {self.prefix + name: each[0] if isinstance(each, list) else each for name, each in results.items()}


def _names(model: Model) -> dict[Tensor, list[str]]:
    """Each saved tensor's keys: its own, and then those from before peft wrapped the model."""
    names: dict[Tensor, dict[str, None]] = {}
    own = [(layer, model.plain_key(f"{name}.")) for name, layer in model.module.named_modules(remove_duplicate=False)]
    for layer, prefix in (*own, *base_layers(model.module)):
        for name, tensor in (*own_parameters(layer).items(), *own_buffers(layer).items()):
            if tensor is not None and is_persistent(layer, name):
                names.setdefault(tensor, {})[(prefix + name).lstrip(".")] = None
    return {tensor: list(keys) for tensor, keys in names.items()}


def _is_wide_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _differ(one: TensorShards | Tensor, other: TensorShards | Tensor) -> bool:
    """It looks at the first rows only, in which two matrices that were trained apart differ."""
    if one is other or not (isinstance(one, TensorShards) and isinstance(other, TensorShards)):
        return False
    start = tuple(slice(0, size if dim else min(size, 16)) for dim, size in enumerate(one.shape))
    return one.shape != other.shape or not torch.equal(one[start], other[start].to(one.dtype))


def _open(path: Path) -> dict[str, TensorShards]:
    try:
        return open_shards(_files(path))
    except SetupError:
        raise
    except (OSError, SafetensorError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise SetupError(
            f"Cannot read the weights in {path}: {error}. They must be whole safetensors files. Download them again; "
            "in a git clone, run `git lfs pull`."
        ) from error


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return _listed_in(path) if path.suffix == ".json" else [path]
    if not path.is_dir():
        raise SetupError(
            f"FSDP(weights=...) is {path}, which does not exist. Give a safetensors file or a folder on this machine. "
            "For a model on the Hugging Face hub, that is `huggingface_hub.snapshot_download(name)`."
        )
    patterns = (
        "model.safetensors",
        "model.safetensors.index.json",
        WEIGHTS,
        "*.safetensors.index.json",
        "*.safetensors",
    )
    for pattern in patterns:
        found = sorted(file for file in path.glob(pattern) if not file.name.startswith("."))
        if len(found) > 1:
            raise SetupError(f"{path} holds {first_few([file.name for file in found])}. Name one file, or their index.")
        if found and not (path / SHARDS).is_dir():
            return _files(found[0])
    if shards := sorted((path / SHARDS).glob("rank-*.safetensors")):
        return shards
    raise SetupError(
        f"{path} holds no safetensors file. Weights in PyTorch's own format cannot be read in parts: load them once, "
        "and write them with `save_pretrained` or `safetensors.torch.save_model`."
    )


def _listed_in(index: Path) -> list[Path]:
    return [index.parent / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
