"""Looking into a run_dir with fsspec alone."""

import json

import fsspec
from safetensors.torch import load


def files_in(run_dir):
    fs, root = fsspec.url_to_fs(run_dir, use_listings_cache=False)
    return sorted(name.removeprefix(root.rstrip("/") + "/") for name in fs.find(root))


def contents(run_dir, name):
    fs, root = fsspec.url_to_fs(run_dir, use_listings_cache=False)
    return fs.cat_file(f"{root}/{name}")


def folders(run_dir):
    """What is in `checkpoints`, whole or not."""
    return sorted({name.split("/")[1] for name in files_in(run_dir) if name.startswith("checkpoints/")})


def whole_steps(run_dir):
    names = [name for name in files_in(run_dir) if name.startswith("checkpoints/step-") and "/manifest.json" in name]
    return [int(name.split("/")[1][5:]) for name in names]


def weights_in(run_dir, name):
    return load(contents(run_dir, f"checkpoints/{name}/weights.safetensors"))


def logged(run_dir, kind):
    records = map(json.loads, contents(run_dir, "log.jsonl").splitlines())
    return [record for record in records if record["kind"] == kind]


def step_names(*steps):
    return [f"step-{step:08d}" for step in steps]
