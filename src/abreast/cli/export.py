"""`abreast export`: a checkpoint's weights as one file that needs no abreast."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abreast.errors import SetupError
from abreast.storage.paths import Location, as_location, drafting, put, reach, size_of

if TYPE_CHECKING:
    from abreast.checkpoint.reading import Opened

SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", type=as_location, help="a checkpoint, or a run's folder or URL for its newest whole one"
    )
    parser.add_argument(
        "output", type=as_location, help="a .safetensors file, or .pt, .pth or .bin for torch.save's format"
    )
    parser.add_argument("--best", action="store_true", help="take the run's best checkpoint instead")
    parser.add_argument("--average", action="store_true", help="write the averaged weights instead")
    parser.add_argument(
        "--dtype", choices=["float16", "bfloat16", "float32", "float64"], help="convert the floating-point weights"
    )
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")
    parser.epilog = "Shards are joined. Exit codes: 0 written, 1 the checkpoint is damaged or too new, 2 bad input."


def run(arguments: argparse.Namespace) -> int:
    _check_output(arguments.output, arguments.force)

    from abreast.checkpoint.reading import opened

    with opened(arguments.path, best=arguments.best) as checkpoint:
        _export(checkpoint, arguments)
    return 0


def _export(checkpoint: Opened, arguments: argparse.Namespace) -> None:
    path, manifest, snapshot, skipped = checkpoint
    for message in skipped:
        print(f"abreast export: {message} Taking {path.name} instead.", file=sys.stderr)
    weights = snapshot["weights"]
    if base := snapshot["state"].get("engine", {}).get("base"):
        print(f"abreast export: {path} leaves out {len(base)} frozen weights, so the output does too.", file=sys.stderr)
    if arguments.average:
        average = snapshot["state"].get("engine", {}).get("average")
        if not average:
            raise SetupError(f"{path} holds no averaged weights: the run kept none. Leave out --average.")
        ties = manifest.get("ties", {})
        weights = {key: average.get(ties.get(key, key), value) for key, value in weights.items()}
    if arguments.dtype:
        weights = {key: _converted(key, value, arguments.dtype) for key, value in weights.items()}
    _write(weights, arguments.output)
    print(f"Wrote the weights of step {snapshot['step']} to {arguments.output} ({size_of(arguments.output):,} bytes).")


def _check_output(output: Location, force: bool) -> None:
    reach(output)
    if Path(output.name).suffix.lower() not in SUFFIXES or output.is_dir():
        raise SetupError(f"The output must be a file that ends in {', '.join(SUFFIXES)}, which {output} is not.")
    if (output.parent / "manifest.json").exists() and (output.parent / "state.json").exists():
        raise SetupError(f"{output} is inside a checkpoint, which must stay as it is. Choose another folder.")
    if output.exists() and not force:
        raise SetupError(f"{output} exists. Choose another name, or pass --force to replace it.")


def _converted(key: str, value: Any, dtype: str) -> Any:
    import torch

    from abreast.checkpoint.stored import TensorShards

    if not isinstance(value, (torch.Tensor, TensorShards)) or not value.dtype.is_floating_point:
        return value
    if isinstance(value, torch.Tensor) and torch.nn.parameter.is_lazy(value):
        return value
    target = getattr(torch, dtype)
    if isinstance(value, torch.Tensor) and value.layout is not torch.strided:
        return value.to(target)
    stored = value if isinstance(value, TensorShards) else TensorShards.of(value)
    parts = (TensorShards.of(shard).full() for _, shard in stored.shards)
    if any(part.to(target).isinf().sum() > part.double().isinf().sum() for part in parts):
        raise SetupError(f"{key} holds values too large for {dtype}. Choose a wider dtype, such as bfloat16.")
    return stored.as_dtype(target)


def _write(weights: dict[str, Any], output: Location) -> None:
    import torch

    from abreast.checkpoint.stored import TensorShards
    from abreast.checkpoint.tensorfile import is_storable, serialize

    def full(value: Any) -> Any:
        if isinstance(value, TensorShards):
            return value.full()
        return value.clone() if type(value) is torch.Tensor else value  # torch.save stores a view's whole storage

    as_safetensors = output.name.lower().endswith(".safetensors")
    if as_safetensors and (unsupported := [key for key, value in weights.items() if not is_storable(key, value)]):
        raise SetupError(f"A safetensors file cannot hold {', '.join(unsupported[:5])}. Export to a .pt file instead.")
    try:
        if as_safetensors:
            put(output, serialize(weights), sync=True)
        else:
            with drafting(output) as draft, open(draft, "xb") as file:
                torch.save({key: full(value) for key, value in weights.items()}, file)
                file.flush()
                os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
        raise OSError(f"Cannot write {output}: {error}") from error
