"""`abreast inspect`: what a checkpoint holds, and whether it is whole."""

from __future__ import annotations

import argparse
import json
import math
import sys
from datetime import datetime, timezone
from pathlib import Path
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="a checkpoint, or a run's folder for its newest whole one")
    parser.add_argument("--best", action="store_true", help="take the run's best checkpoint instead")
    parser.add_argument("--weights", action="store_true", help="list each weight with its dtype and shape")
    parser.add_argument("--json", action="store_true", help="print JSON, which always lists the weights")
    parser.epilog = "Every checksum is verified. Exit codes: 0 whole, 1 damaged or too new, 2 no such checkpoint."


def run(arguments: argparse.Namespace) -> int:
    from abreast.checkpoint.folder import locate

    path, manifest, damaged = locate(arguments.path, best=arguments.best)
    for message in damaged:
        print(f"abreast inspect: {message}", file=sys.stderr)
    facts = _facts(path, manifest)
    print(json.dumps(facts, indent=1) if arguments.json else _as_text(facts, arguments.weights))
    return 1 if damaged else 0


def _facts(path: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    from abreast.checkpoint.manifest import shard_paths
    from abreast.checkpoint.reading import load

    snapshot = load(path, manifest, lazy=True)
    state = snapshot["state"] if isinstance(snapshot["state"], dict) else {}
    weights = {key: _describe(value) for key, value in snapshot["weights"].items()}
    row = {str(key): x for key, x in (state.get("history") or [{}])[-1].items() if type(x) in (int, float)}
    return {
        "path": str(path),
        **{key: manifest.get(key) for key in ("version", "step", "epoch", "time", "abreast", "torch", "score")},
        "bytes": sum(receipt["bytes"] for receipt in manifest["files"].values()),
        "shards": len(shard_paths(path, manifest)),
        "values": sum(math.prod(weight["shape"]) for weight in weights.values() if weight["shape"] is not None),
        "state": {str(key): _parts(value) for key, value in state.items()},
        "logs": {key: value if math.isfinite(value) else None for key, value in row.items()},
        "weights": weights,
    }


def _describe(value: Any) -> dict[str, Any]:
    from torch.nn.parameter import is_lazy

    if hasattr(value, "dtype") and not is_lazy(value) and hasattr(value, "shape"):
        return {"dtype": str(value.dtype).removeprefix("torch."), "shape": list(value.shape)}
    return {"dtype": type(value).__name__, "shape": None}


def _parts(value: Any) -> list[str]:
    return [str(key) for key, part in value.items() if part is not None] if isinstance(value, dict) else []


def _as_text(facts: dict[str, Any], list_weights: bool) -> str:
    weights, score = facts["weights"], facts["score"]
    dtypes = ", ".join(dict.fromkeys(weight["dtype"] for weight in weights.values()))
    layout = f"sharded over {facts['shards']} ranks" if facts["shards"] else "not sharded"
    when = datetime.fromtimestamp(facts["time"] or 0, timezone.utc).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
    logs = {key: "not finite" if value is None else value for key, value in facts["logs"].items()}
    rows = {
        "checkpoint": facts["path"],
        "status": "whole: every checksum matches",
        "position": f"step {facts['step']}, finished epochs {facts['epoch']}",
        "written": f"{when} by abreast {facts['abreast']} with torch {facts['torch']}",
        "format": f"version {facts['version']}, {layout}, {facts['bytes']:,} bytes",
        "weights": f"{len(weights)} entries, {facts['values']:,} values ({dtypes})",
        "state": ", ".join(f"{key} ({', '.join(parts)})" if parts else key for key, parts in facts["state"].items()),
        "score": score and f"{score['metric']} {score['value']:.6g}",
        "last row": ", ".join(f"{key} {f'{x:.6g}' if type(x) is float else x}" for key, x in logs.items()),
    }
    lines = [f"{label:<11}{text}" for label, text in rows.items() if text]
    if list_weights:
        width = max(map(len, weights), default=0)
        for key, weight in weights.items():
            shape = "" if weight["shape"] is None else weight["shape"]
            lines.append(f"  {key:<{width}}  {weight['dtype']} {shape}".rstrip())
    # Names come from the file, and must not steer the terminal.
    return "\n".join("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines)
