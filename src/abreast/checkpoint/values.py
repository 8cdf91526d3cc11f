"""One nested value as bytes, encoded as a checkpoint's state is, so that reading it runs no code."""

from __future__ import annotations

import json
from typing import Any

from safetensors.torch import load

from abreast.checkpoint.decoding import decode
from abreast.checkpoint.encoding import EncodedSnapshot, as_tensor
from abreast.checkpoint.tensorfile import serialize

_TREE = "tree"  # the names of the value's own tensors start with "state"


def dump_value(value: Any) -> bytes:
    encoded = EncodedSnapshot({"weights": {}, "state": value})
    return b"".join(serialize({**encoded.tensors, _TREE: as_tensor(encoded.tree["state"])}))


def load_value(data: bytes) -> Any:
    tensors = load(data)
    return decode(json.loads(tensors[_TREE].numpy().tobytes()), tensors.__getitem__)
