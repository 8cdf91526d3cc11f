"""Whether the software that a back-end test needs is here. scripts/setup-backends.sh installs all of it."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sys

import pytest

MODULES = {"horovod": "horovod", "xla": "torch_xla"}
WEED = os.path.join(os.path.dirname(sys.executable), "weed")
TIMM = os.path.join(sys.prefix, "timm-alone")
"""timm is not on the path, where transformers would find it and then need torchvision."""
PROGRAMS = {
    "slurm": ("slurmctld", "slurmd", "srun", "sbatch", "scontrol", "munged", "mungekey"),
    "mpi": ("mpirun",),
    "netns": ("unshare", "ip"),
}


def require(*names):
    """Skips the test, or the module that is being imported, unless these back ends are here.

    With ABREAST_REQUIRE_BACKENDS=1 a missing one is a failure instead.
    """
    for name in names:
        reason = missing(name)
        if reason and os.environ.get("ABREAST_REQUIRE_BACKENDS") == "1":
            pytest.fail(f"{reason}, and ABREAST_REQUIRE_BACKENDS=1 forbids skipping", pytrace=False)
        if reason:
            pytest.skip(reason, allow_module_level=True)


@functools.cache
def missing(name):
    """Why the back end cannot be used, or None. It imports nothing."""
    if name == "s3":
        return None if os.path.exists(WEED) else f"{WEED} not found (see scripts/setup-backends.sh)"
    if name == "timm":
        return None if os.path.isdir(TIMM) else f"{TIMM} not found (see scripts/setup-backends.sh)"
    if name in MODULES:
        found = importlib.util.find_spec(MODULES[name])
        return None if found else f"{MODULES[name]} is not installed (see scripts/setup-backends.sh)"
    absent = [program for program in PROGRAMS[name] if not shutil.which(program)]
    if absent:
        return f"{', '.join(absent)} not found (see scripts/setup-backends.sh)"
    if name == "slurm" and os.geteuid() != 0:
        return "Slurm's daemons need root"
    if name == "netns" and subprocess.run(["unshare", "--net", "true"], capture_output=True, timeout=60).returncode:
        return "this user may not make a network namespace"
    return None
