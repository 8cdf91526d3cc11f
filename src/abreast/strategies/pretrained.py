"""Finds each tensor of a model on the meta device in the files of `FSDP(weights=...)`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from abreast._torch import is_persistent, own_buffers, own_parameters
from abreast.checkpoint.matching import first_few
from abreast.checkpoint.stored import TensorShards
from abreast.errors import SetupError
from abreast.hugging_face import adapter_layers, base_layers, pretrained_models
from abreast.model import Model
from abreast.strategies.weight_files import WeightFiles

Values = Iterator[tuple[Tensor, Tensor | TensorShards]]
REMEDIES = {
    "Missing": (
        'Build a layer that is meant to be new, such as a classifier, outside `torch.device("meta")`. An adapter, or a '
        "checkpoint with frozen=False, goes after its base model: weights=[base, adapter]."
    ),
    "Of another shape": (
        "To add tokens, load the model once with `from_pretrained`, resize it and save it. Build a head with other "
        'classes outside `torch.device("meta")`.'
    ),
    "Quantized": "Use the model's weights in bfloat16 or wider.",
    "Not tied there": "Build the model without that tie; in transformers, tie_word_embeddings=False.",
}


class Pretrained:
    """Raises SetupError unless the files fit the model. Of several paths, the last that has a tensor gives it."""

    def __init__(self, model: Model, paths: Sequence[Path]) -> None:
        names = _names(model)
        self._files = [WeightFiles(path, model.module, {k for keys in names.values() for k in keys}) for path in paths]
        self.found: dict[Tensor, tuple[WeightFiles, str]] = {}
        self._passed_over: list[str] = []
        self._match(model, names)

    def _match(self, model: Model, names: Mapping[Tensor, list[str]]) -> None:
        adapters = adapter_layers(model.module)
        needed = {
            tensor
            for layer in model.module.modules()
            for name, tensor in _saved_tensors(layer)
            # A buffer of a meta layer has values if only the parameters were built on the meta device.
            if layer not in adapters
            and (tensor.is_meta or (name in own_buffers(layer) and any(p.is_meta for p in layer.parameters(False))))
        }
        problems: dict[str, list[str]] = {kind: [] for kind in REMEDIES}
        for tensor, keys in names.items():
            offers = [(files, found) for files in self._files if (found := [k for k in keys if k in files.sources])]
            for files, found in offers:
                files.unused -= {stored for key in found for stored in files.made_of[key]}
            if not offers:
                if tensor in needed and not keys[0].endswith("num_batches_tracked"):  # torch does without it too
                    problems["Missing"].append(keys[0])
                continue
            files, (key, *others) = offers[-1]
            source = files.sources[key]
            if not tensor.is_meta and isinstance(tensor, nn.Parameter):
                self._passed_over.append(key)
            elif source.shape != tensor.shape:
                if tensor in needed or tensor.is_meta:
                    shapes = f"{tuple(source.shape)} there and {tuple(tensor.shape)} in the model"
                    problems["Of another shape"].append(f"{key} is {shapes}")
            elif source.dtype != tensor.dtype and _is_wide_float(source.dtype) != _is_wide_float(tensor.dtype):
                problems["Quantized"].append(f"{key} is {source.dtype} there and {tensor.dtype} in the model")
            elif "modules_to_save" not in keys[0] and (
                tied := [k for k in others if _differ(source, files.sources[k])]
            ):
                problems["Not tied there"].append(f"{key} and {tied[0]} differ, but are one tensor in the model")
            else:
                self.found[tensor] = files, key
        for files in self._files:
            files.unused = {key for key in files.unused if not any(re.search(each, key) for each in files.ignored)}
        if problems := {kind: found for kind, found in problems.items() if found}:
            listed = {**problems, "Only in the files": sorted(key for files in self._files for key in files.unused)}
            lines = [f"The weights in {' and '.join(str(files.path) for files in self._files)} do not fit the model."]
            lines += [f"  {kind}: {first_few(found)}" for kind, found in listed.items() if found]
            lines += [
                " ".join(
                    ["Check that its configuration is that of these weights.", *map(REMEDIES.__getitem__, problems)]
                )
            ]
            raise SetupError("\n".join(lines))

    def warnings(self) -> Iterator[str]:
        for files in (files for files in self._files if files.unused):
            yield (
                f"The model has no place for {len(files.unused)} of the weights in {files.path}: "
                f"{first_few(sorted(files.unused))}. Weights go by their keys, so unless it leaves these out on "
                "purpose, check its configuration and the numbers of its layers."
            )
        if self._passed_over:
            yield (
                f"The pretrained {first_few(self._passed_over)} are not loaded, since those layers were built with "
                'values of their own. Unless they are meant to be new, build them inside `torch.device("meta")`.'
            )

    def values(self) -> Values:
        """Each tensor with its values. Only what transformers converts is read now, one layer at a time."""
        for tensor, (files, key) in self.found.items():
            if isinstance(source := files.sources[key], TensorShards):
                yield tensor, source.as_dtype(tensor.dtype)
        for files in self._files:
            own = {tensor: key for tensor, (origin, key) in self.found.items() if origin is files}
            for conversion in files.conversions:
                made = conversion.run(TensorShards.full)
                yield from ((tensor, made[key].to(tensor.dtype)) for tensor, key in own.items() if key in made)


def load_generation_config(module: nn.Module, paths: Sequence[Path]) -> None:
    """As `from_pretrained` does, and `from_config` cannot. What the script has set in it stays."""
    folders = [path for path in paths if (path / "generation_config.json").is_file()]
    models: list[Any] = [each.layer for each in pretrained_models(module)] if folders else []
    for model in (model for model in models if model.can_generate()):
        present, kind = model.generation_config, type(model.generation_config)
        default, model.generation_config = vars(kind.from_model_config(model.config)), kind.from_pretrained(folders[-1])
        changed = {key: value for key, value in vars(present).items() if value != default.get(key) and key[0] != "_"}
        vars(model.generation_config).update(changed)


def _saved_tensors(layer: nn.Module) -> list[tuple[str, Tensor]]:
    named = (*own_parameters(layer).items(), *own_buffers(layer).items())
    return [(name, tensor) for name, tensor in named if tensor is not None and is_persistent(layer, name)]


def _names(model: Model) -> dict[Tensor, list[str]]:
    """Each saved tensor's keys: its own, that in peft's file of an adapter, and those from before peft wrapped it."""
    names: dict[Tensor, dict[str, None]] = {}
    layers = list(model.module.named_modules(remove_duplicate=False))
    adapters = {name for _, layer in layers for name in vars(layer).get("peft_config", ())}
    for prefix, layer in layers:
        for name, tensor in _saved_tensors(layer):
            key = model.plain_key(f"{prefix}.{name}".lstrip("."))
            in_adapter = ".".join(part for part in key.split(".") if part not in {"modules_to_save", *adapters})
            names.setdefault(tensor, {}).update(dict.fromkeys([key, in_adapter] if adapters else [key]))
    originals: dict[str, Tensor] = {}
    copies: dict[Tensor, Tensor] = {}
    for layer, prefix in base_layers(model.module):
        for name, tensor in _saved_tensors(layer):
            names[tensor][prefix + name] = None
            copies[tensor] = originals.setdefault(prefix + name, tensor)
    # The copy in `modules_to_save` of a tied layer starts from any key of the tie.
    return {tensor: list(keys | names[copies.get(tensor, tensor)]) for tensor, keys in names.items()}


def _is_wide_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _differ(one: TensorShards | Tensor, other: TensorShards | Tensor) -> bool:
    """It looks at the first rows only, in which two matrices that were trained apart differ."""
    if one is other or not (isinstance(one, TensorShards) and isinstance(other, TensorShards)):
        return False
    start = tuple(slice(0, size if dim else min(size, 16)) for dim, size in enumerate(one.shape))
    return one.shape != other.shape or not torch.equal(one[start], other[start].to(one.dtype))
