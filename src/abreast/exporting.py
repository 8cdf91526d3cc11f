"""`Trainer.export`: the weights as files that need no abreast. What is on the disk is copied one tensor at a time."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from torch import Tensor

from abreast.checkpoint.manifest import MANIFEST, TREE
from abreast.checkpoint.matching import first_few
from abreast.checkpoint.stored import TensorShards
from abreast.checkpoint.tensorfile import is_storable, serialize
from abreast.errors import AbreastWarning, SetupError
from abreast.hugging_face import adapter_layers, is_from, is_pretrained_model
from abreast.state import TrainState
from abreast.storage import paths
from abreast.storage.paths import Location
from abreast.strategies.on_disk import read_weights

MODEL = "model.safetensors"
LOADED = ("model*.safetensors*", "pytorch_model*.bin*", "adapter_model.*", "adapter_config.json")
"""What `from_pretrained` may pick in a folder."""
NOT_RESUMED = (
    "This Trainer has not trained or resumed, so the export has its first weights and not those of the run_dir. Call "
    "fit(..., resume=True) first."
)


def check_destination(path: Location, bases: Sequence[Path]) -> None:
    """`bases` are the paths of the pretrained weights."""
    paths.reach(path)
    folder = path.parent if _is_file(path) else path
    if Path(path.name).suffix.lower() in (".pt", ".pth", ".bin", ".ckpt"):
        raise SetupError(f"`export` writes safetensors, not {path.name}. Give a .safetensors file, or a folder.")
    if path.exists() and path.is_dir() == _is_file(path):
        is_a = "a folder" if path.is_dir() else "a file that does not end in .safetensors"
        raise SetupError(f"Cannot export to {path}, which is {is_a}. Choose another name.")
    if (folder / MANIFEST).exists() and (folder / TREE).exists():
        raise SetupError(f"{folder} is a checkpoint, which must stay as it is. Choose another folder.")
    for base in bases if isinstance(path, Path) and path.exists() else ():
        places = (
            [base, *base.glob("*.safetensors")] if base.is_dir() else [base, *([base.parent] * (base.name == MODEL))]
        )
        if any(place.exists() and place.samefile(str(path)) for place in places):
            raise SetupError(f"{path} holds the pretrained weights, which a resume needs. Choose another place.")


def _is_file(path: Location) -> bool:
    return path.name.lower().endswith(".safetensors")


def export(state: TrainState, path: Location) -> None:
    model: Any = state.module
    if _is_file(path):
        paths.put(path, serialize(_weights(state)), sync=True)
        return
    with _drafting(path) as draft:
        if is_from("peft", model, "PeftModel") or (is_pretrained_model(model) and vars(model).get("peft_config")):
            _save_adapters(state, draft)
        elif is_pretrained_model(model) and not state.on_disk:
            model.save_pretrained(draft)
        elif is_pretrained_model(model):
            model.save_pretrained(draft, state_dict={})  # all but the weights
            tied = getattr(model, "all_tied_weights_keys", ())
            weights, ties = _weights(state), state.model.ties()
            repeated = {key if key in tied else first for key, first in ties.items() if key in tied or first in tied}
            paths.write(draft / MODEL, serialize({key: weights[key] for key in weights if key not in repeated}))
        else:
            paths.write(draft / MODEL, serialize(_weights(state)))


def _weights(state: TrainState) -> dict[str, Tensor | TensorShards]:
    named, ties = state.model.parameters(), state.model.ties()
    if state.on_disk and not state.on_disk.keys() <= state.model.weights().keys():
        read_weights(state)  # its own state_dict renames them, or computes from them
    weights = state.model.weights()
    for key in weights:
        if (stored := state.on_disk.get(name := ties.get(key, key))) is not None:
            weights[key] = stored.as_dtype(named[name].dtype)
    if others := [key for key, value in weights.items() if not is_storable(key, value)]:
        raise SetupError(
            f"Safetensors cannot hold {first_few(others)}. Use torch.save(trainer.model.state_dict(), ...)."
        )
    return weights


def _save_adapters(state: TrainState, folder: Path) -> None:
    """Of the base model, only what peft saves with an adapter is read."""
    from peft import get_peft_model_state_dict

    model: Any = state.module
    live, named = model.state_dict(keep_vars=True), state.model.parameters()
    saved = {id(each) for name in model.peft_config for each in get_peft_model_state_dict(model, live, name).values()}
    saved |= {id(each) for layer in adapter_layers(model) for each in layer.parameters(recurse=False)}
    read_weights(state, [name for name, parameter in named.items() if id(parameter) in saved])
    if lost := [name for name, parameter in named.items() if parameter.requires_grad and id(parameter) not in saved]:
        warnings.warn(
            f"The export holds only the adapter, but these are trained too: {first_few(lost)}. Export to a "
            ".safetensors file, which holds all weights, or name their layers in the adapter's `modules_to_save`.",
            AbreastWarning,
            stacklevel=5,
        )
    model.save_pretrained(str(folder))


@contextmanager
def _drafting(folder: Location) -> Iterator[Path]:
    """A folder whose files then replace those of their names in `folder`, each at once."""
    local = folder if isinstance(folder, Path) and not paths.is_bucket(folder) else None
    with tempfile.TemporaryDirectory(prefix=paths.SCRATCH, dir=local) as name:
        yield (draft := Path(name))
        files = paths.sizes(draft)
        others = [each for each in paths.names(folder) if each not in files]
        if stale := [each for each in others if any(fnmatchcase(each, pattern) for pattern in LOADED)]:
            raise SetupError(
                f"{folder} holds {first_few(stale)}, which `from_pretrained` might load in place of this export. "
                "Delete those, or choose another folder."
            )
        for file, size in files.items():
            if local:
                (local / file).parent.mkdir(exist_ok=True)
                (draft / file).replace(local / file)
            else:
                paths.copy(draft / file, folder / file, size)
