"""`abreast inspect`: verifies a checkpoint and describes its contents."""

from __future__ import annotations

import argparse
import json
import math
import sys
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any

from abreast.callbacks.formatting import printable
from abreast.storage.paths import as_location

if TYPE_CHECKING:
    from abreast.checkpoint.reading import Opened


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", type=as_location, help="a checkpoint, or a run's folder or URL for its newest whole one"
    )
    parser.add_argument("--best", action="store_true", help="take the run's best checkpoint instead")
    parser.add_argument("--weights", action="store_true", help="list each weight with its dtype and shape")
    parser.add_argument("--json", action="store_true", help="print JSON, which always lists the weights")
    parser.epilog = "Every checksum is verified. Exit codes: 0 whole, 1 damaged or too new, 2 no such checkpoint."


def run(arguments: argparse.Namespace) -> int:
    from abreast.checkpoint.reading import opened

    with opened(arguments.path, best=arguments.best) as checkpoint:
        for message in checkpoint.skipped:
            print(f"abreast inspect: {message}", file=sys.stderr)
        summary = _summarize(checkpoint)
    print(json.dumps(summary, indent=1) if arguments.json else _as_text(summary, arguments.weights))
    return 1 if checkpoint.skipped else 0


def _summarize(checkpoint: Opened) -> dict[str, Any]:
    from abreast.checkpoint.manifest import shard_names, total_bytes

    path, manifest, snapshot, _ = checkpoint
    state = snapshot["state"] if isinstance(snapshot["state"], dict) else {}
    weights = {key: _describe_weight(value) for key, value in snapshot["weights"].items()}
    row = {str(key): x for key, x in (state.get("history") or [{}])[-1].items() if type(x) in (int, float)}
    return {
        "path": str(path),
        **{key: manifest.get(key) for key in ("version", "step", "epoch", "time", "abreast", "torch", "score")},
        "bytes": total_bytes(manifest),
        "shards": len(shard_names(manifest)),
        "values": sum(math.prod(weight["shape"]) for weight in weights.values() if weight["shape"] is not None),
        "state": {str(key): _keys(value) for key, value in state.items()},
        "logs": {key: value if math.isfinite(value) else None for key, value in row.items()},
        "weights": weights,
    }


def _describe_weight(value: Any) -> dict[str, Any]:
    from torch.nn.parameter import is_lazy

    if hasattr(value, "dtype") and not is_lazy(value) and hasattr(value, "shape"):
        return {"dtype": str(value.dtype).removeprefix("torch."), "shape": list(value.shape)}
    return {"dtype": type(value).__name__, "shape": None}


def _keys(value: Any) -> list[str]:
    return [str(key) for key, part in value.items() if part is not None] if isinstance(value, dict) else []


def _as_text(summary: dict[str, Any], list_weights: bool) -> str:
    weights, score = summary["weights"], summary["score"]
    dtypes = ", ".join(dict.fromkeys(weight["dtype"] for weight in weights.values()))
    layout = f"sharded over {summary['shards']} ranks" if summary["shards"] else "not sharded"
    when = datetime.fromtimestamp(summary["time"] or 0, timezone.utc).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
    logs = {key: "not finite" if value is None else value for key, value in summary["logs"].items()}
    rows = {
        "checkpoint": summary["path"],
        "status": "whole: every checksum matches",
        "position": f"step {summary['step']}, finished epochs {summary['epoch']}",
        "written": f"{when} by abreast {summary['abreast']} with torch {summary['torch']}",
        "format": f"version {summary['version']}, {layout}, {summary['bytes']:,} bytes",
        "weights": f"{len(weights)} entries, {summary['values']:,} values ({dtypes})",
        "state": ", ".join(f"{key} ({', '.join(parts)})" if parts else key for key, parts in summary["state"].items()),
        "score": score and f"{score['metric']} {score['value']:.6g}",
        "last row": ", ".join(f"{key} {f'{x:.6g}' if type(x) is float else x}" for key, x in logs.items()),
    }
    lines = [f"{label:<11}{text}" for label, text in rows.items() if text]
    if list_weights:
        width = max(map(len, weights), default=0)
        for key, weight in weights.items():
            shape = "" if weight["shape"] is None else weight["shape"]
            lines.append(f"  {key:<{width}}  {weight['dtype']} {shape}".rstrip())
    return "\n".join(map(printable, lines))  # names from the file may hold control characters
