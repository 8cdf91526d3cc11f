"""A simulated accelerator: plain tensors on "cuda:N" or "mps:0", whose values the CPU kernels compute.

    python -m tests.simulator cuda:2 -m pytest -m gpu
    python -m tests.simulator mps script.py

Every process under that command that imports torch has the devices. docs/testing.md says what is simulated and what
is not. This module and `__main__` must not import torch.
"""

import os

DEVICES = os.environ.get("SIMULATED_DEVICES", "")
"""Such as "cuda:2" or "mps"; empty outside the simulator."""
KIND = DEVICES.partition(":")[0]
COUNT = int(DEVICES.partition(":")[2] or 1)
