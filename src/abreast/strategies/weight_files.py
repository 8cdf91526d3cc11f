"""One path of `FSDP(weights=...)`: its files, and their tensors under the names that the model has for them."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from abreast.checkpoint.manifest import SHARDS, WEIGHTS
from abreast.checkpoint.matching import first_few
from abreast.checkpoint.stored import TensorShards, open_shards
from abreast.errors import SetupError
from abreast.hugging_face import pretrained_models

LEFTOVERS = (r"inv_freq$", r"position_ids$", r"\.masked_bias$", r"^state/")
"""Buffers that older releases of transformers saved, and the rest of a sharded checkpoint."""


class WeightFiles:
    """It reads only the headers. `keys` are all those by which `module` knows its tensors."""

    def __init__(self, path: Path, module: nn.Module, keys: Collection[str]) -> None:
        self.path, self._stored = path, _open(path)
        self.sources: dict[str, TensorShards | Tensor] = dict(self._stored)
        """What transformers must convert is a meta tensor here."""
        self.made_of = {key: [key] for key in self._stored}
        """For each source, its keys in the files."""
        self.unused = set(self._stored)
        self.conversions: list[_Conversion] = []
        self.ignored = list(LEFTOVERS)
        for layer, prefix in pretrained_models(module):
            self._translate(layer, prefix, {key.removeprefix(prefix): True for key in keys if key.startswith(prefix)})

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
            elif name in known and self.sources.setdefault(prefix + name, self._stored[key]) is self._stored[key]:
                self.made_of[prefix + name] = [key]
        for conversion in conversions.values():
            try:
                shapes = conversion.run(lambda stored: torch.empty(stored.shape, dtype=stored.dtype, device="meta"))
            except (RuntimeError, ValueError) as error:
                raise SetupError(f"{self.path} has misshapen parts of {conversion.name!r}: {error}") from error
            self.sources |= shapes
            self.made_of |= {name: [key for key, *_ in conversion.inputs] for name in shapes}
        self.conversions += conversions.values()
        self.ignored += getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()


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
    if (path / "checkpoints").is_dir():
        raise SetupError(f"{path} is a run. Name one of its checkpoints, such as {path / 'checkpoints' / 'best'}.")
    raise SetupError(
        f"{path} holds no safetensors file. Weights in PyTorch's own format cannot be read in parts: load them once, "
        "and write them with `save_pretrained` or `safetensors.torch.save_model`."
    )


def _listed_in(index: Path) -> list[Path]:
    return [index.parent / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
