"""python -m tests.simulator DEVICES ARGS...: runs this Python with ARGS and simulated DEVICES (cuda:N or mps)."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def build_shim():
    """Compiles shim.cpp against the installed torch, once."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    if (torch / "lib/libtorch_cuda.so").exists() or sys.platform != "linux":
        sys.exit("The simulator needs Linux and a CPU-only build of torch. With an accelerator, run `make test-gpu`.")
    source = HERE / "shim.cpp"
    key = hashlib.sha256((torch / "version.py").read_bytes() + source.read_bytes() + bytes(torch)).hexdigest()[:16]
    shim = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "abreast", f"simulator-{key}.so")
    if not shim.exists():
        if not shutil.which("g++"):
            sys.exit("The simulator needs g++. Install it, for example with `apt-get install g++`.")
        shim.parent.mkdir(parents=True, exist_ok=True)
        partial = shim.with_suffix(f".{os.getpid()}")
        linking = [f"-L{torch}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch}/lib"]
        flags = ["-std=c++20", "-O0", "-w", "-shared", "-fPIC", f"-I{torch}/include"]
        subprocess.run(["g++", *flags, source, "-o", partial, *linking], check=True)
        partial.replace(shim)
    return shim


if len(sys.argv) < 2 or not re.fullmatch(r"cuda:[1-8]|mps", sys.argv[1]):
    sys.exit(__doc__)
path = os.pathsep.join(filter(None, [str(HERE / "startup"), str(HERE.parents[1]), os.environ.get("PYTHONPATH")]))
settings = {"SIMULATED_DEVICES": sys.argv[1], "SIMULATOR_SHIM": str(build_shim()), "PYTHONPATH": path}
os.execve(sys.executable, [sys.executable, *sys.argv[2:]], os.environ | settings)
