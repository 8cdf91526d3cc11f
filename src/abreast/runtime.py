"""What depends on the kind of device: moving data to it, and reading numbers back with one host sync."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from abreast import comm
from abreast.comm import World
from abreast.data.transfer import in_single_precision, to_device
from abreast.optim.gradients import all_finite, host_norm, total_norm

Number = float | Tensor
"""A value on the host, or a scalar still on the device."""


class Runtime:
    def __init__(self, world: World, exact_norm: bool) -> None:
        self.world, self.device, self.exact_norm = world, world.device, exact_norm
        self.reads_are_free = self.device.type == "cpu"
        self.sum_dtype = torch.float64 if self.device.type in ("cpu", "cuda") else torch.float32

    def move(self, data: Any) -> Any:
        if self.device.type == "mps":
            data = in_single_precision(data, self.world.warn)
        return to_device(data, self.device)

    def norm(self, gradients: list[Tensor]) -> Number:
        """The 2-norm. Unless `exact_norm`, only its being finite matters, and a cheaper number may stand for it."""
        if not self.reads_are_free:
            return total_norm(gradients) if gradients else 0.0
        if not self.exact_norm and all_finite(gradients):
            return 0.0
        return host_norm(gradients)

    def stack(self, numbers: Sequence[Number]) -> Tensor:
        """The numbers as one vector on the device."""
        places = [index for index, number in enumerate(numbers) if isinstance(number, Tensor)]
        known = [0.0 if isinstance(number, Tensor) else number for number in numbers] if places else numbers
        vector = torch.tensor(known, dtype=self.sum_dtype, device="cpu").to(self.device, non_blocking=True)
        if places:
            rest = torch.stack([torch.as_tensor(numbers[index]).to(self.device, self.sum_dtype) for index in places])
            vector.index_copy_(0, torch.tensor(places, device="cpu").to(self.device, non_blocking=True), rest)
        return vector

    def read(self, numbers: list[Number]) -> list[float]:
        """The numbers as floats, with at most one host sync."""
        scalars = [number.to(self.device, self.sum_dtype) for number in numbers if isinstance(number, Tensor)]
        if not scalars:
            return cast(list[float], numbers)
        values = iter(self.fetch(torch.stack(scalars)))
        return [next(values) if isinstance(number, Tensor) else number for number in numbers]

    def fetch(self, vector: Tensor) -> list[float]:
        """The one place where an update waits for the device."""
        values = vector.tolist()
        comm.check_device_results(self.world)
        return values

    def launch(self) -> None:
        """An update or a piece is over. A device that only records operations starts running them now."""
