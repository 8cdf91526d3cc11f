"""The calling process's side of a model that has no values in memory: on the meta device, or left on the disk."""

from __future__ import annotations

import warnings
from functools import partial

from abreast.checkpoint.shard_folder import Keeper, shard_folder_of
from abreast.checkpoint.stored import TensorShards
from abreast.errors import AbreastWarning
from abreast.placement import place, set_value
from abreast.state import TrainState
from abreast.strategies import FSDP, Strategy

MOST_OPEN_FILES = 64


def find_first_values(state: TrainState, strategy: Strategy) -> None:
    """Gives a meta model the values with which "fsdp" would start. Pretrained ones stay on the disk."""
    tensors = [*state.module.parameters(), *state.module.buffers()]
    if not isinstance(strategy, FSDP) or sum(tensor.is_meta for tensor in tensors) <= len(state.on_disk):
        return
    place([state.module], state.optimizers.values(), None, state.config.formats)
    names = {parameter: name for name, parameter in state.model.parameters().items()}
    for tensor, value in list(strategy.first_values(state, partial(warnings.warn, category=AbreastWarning))):
        if isinstance(value, TensorShards) and tensor in names:
            state.on_disk[names[tensor]] = value
        else:
            set_value(tensor, value.full() if isinstance(value, TensorShards) else value)


def keep_files(state: TrainState, keepers: list[Keeper]) -> None:
    """After a call: keeps the files that the state refers to, and lets go of the others."""
    if state.shard_folder is not None:
        keepers.append(Keeper(state.shard_folder))
        state.shard_folder = None
    if not (keepers or state.built_on_meta):
        return
    files = {file for each in state.left_on_disk() for file in each.files()}
    folders = set(map(shard_folder_of, files))
    keepers[:] = [keeper for keeper in keepers if keeper.folder.name in folders]
    for file in files if len(files) <= MOST_OPEN_FILES else ():  # so that the model outlives a temporary run_dir
        file.hold()
