"""An XLA device's generator, whose whole state is one seed. The function names are those of `torch.cuda`."""

import torch
import torch_xla.core.xla_model as xm


def get_rng_state(device: torch.device) -> int:
    return xm.get_rng_state(str(device))


def set_rng_state(state: int, device: torch.device) -> None:
    xm.set_rng_state(state, str(device))
