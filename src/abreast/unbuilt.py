"""The calling process's side of a model that has no values in memory: on the meta device, or left on the disk."""

from __future__ import annotations

import warnings
from functools import partial

from abreast.checkpoint.shard_folder import Keeper, shard_folder_of
from abreast.errors import AbreastWarning
from abreast.state import TrainState
from abreast.strategies import FSDP, Strategy

MOST_OPEN_FILES = 64


def find_first_values(state: TrainState, strategy: Strategy) -> None:
    """Under "fsdp" a meta model gets the values that it would start with."""
    if isinstance(strategy, FSDP):
        strategy.find_first_values(state, partial(warnings.warn, category=AbreastWarning))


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
