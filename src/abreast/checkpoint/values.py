"""One nested value in one file, encoded as a checkpoint's state is, so that reading it runs no code."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from abreast.checkpoint.decoding import decode
from abreast.checkpoint.disk import write_file
from abreast.checkpoint.encoding import EncodedSnapshot
from abreast.checkpoint.tensorfile import serialize

_TREE = "tree"  # the names of the value's own tensors start with "state"


def write_value(path: Path, value: Any) -> None:
    encoded = EncodedSnapshot({"weights": {}, "state": value})
    text = torch.frombuffer(bytearray(json.dumps(encoded.tree["state"]).encode()), dtype=torch.uint8)
    write_file(path, serialize({**encoded.tensors, _TREE: text}))


def read_value(path: Path) -> Any:
    tensors = load_file(path)
    return decode(json.loads(tensors[_TREE].numpy().tobytes()), lambda name: tensors[name].clone())
