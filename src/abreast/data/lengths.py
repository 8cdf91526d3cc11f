"""Noticing that the lengths of a `Tokens` do not fit the data, or differ between the ranks."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

from abreast.comm import World
from abreast.data.checks import length_of
from abreast.data.pieces import SortedCut
from abreast.data.tokens import USE_FUNCTION, Tokens
from abreast.errors import DataError
from abreast.tree import attributes, children

Sizes = dict[str, int]
"""The length of each axis of each part of a sample, by a name for both."""
Measured = list[tuple[int, Sizes]]
"""Samples' given lengths, each with its sizes."""

FEWEST_SAMPLES, MOST_SAMPLES = 16, 128
"""How many of the first samples are compared with their lengths."""
MOST_PARTS = 16
TEXT = " (text)"


def check_length_count(lengths: np.ndarray, dataset: Any) -> None:
    if (samples := length_of(dataset)) in (None, len(lengths)):
        return
    remedy = "Give one for each index of the loader's dataset, or a function of a sample."
    if isinstance(dataset, Subset) and length_of(dataset.dataset) == len(lengths):
        remedy = "It is a Subset, so give its own: [lengths[index] for index in subset.indices]."
    raise DataError(f"Tokens has {len(lengths)} lengths, but the dataset has {samples} samples. {remedy}")


def sizes_of(sample: Any) -> Sizes:
    """A length may also be that of the longest part, or of all parts together, as for a source and a target."""
    sizes = dict(_sizes(sample, "sample", 0))
    firsts = [size for name, size in sizes.items() if name.startswith("len(")]
    return {**sizes, "max": max(firsts, default=0), "sum": sum(firsts)}


def _sizes(value: Any, name: str, depth: int) -> Iterator[tuple[str, int]]:
    if isinstance(value, (Tensor, np.ndarray)):
        for axis, size in enumerate(() if getattr(value, "is_nested", False) else value.shape):
            yield f"{name}.shape[{axis}]" if axis else f"len({name})", size
    elif isinstance(value, (str, bytes)):
        yield f"len({name}){TEXT}", len(value)
    elif depth < 4:
        if isinstance(value, (list, tuple)):
            yield f"len({name})", len(value)
        values = children(value)
        keys = islice(value if isinstance(value, dict) else count(), MOST_PARTS)
        for key, inner in attributes(value).items() if values is None else zip(keys, values, strict=False):
            yield from _sizes(inner, f"{name}.{key}" if values is None else f"{name}[{key!r}]", depth + 1)


class LengthChecks:
    """The source notes each batch as it loads it, and all ranks check it together when its turn comes."""

    def __init__(self, world: World, shared: bool) -> None:
        """`shared`: the ranks divide each batch between them."""
        self._world, self._shared = world, shared
        self._noted: dict[int, tuple[SortedCut, Measured]] = {}
        self._measured: Measured = []
        self._samples = 0

    @property
    def measures(self) -> bool:
        """Whether the sizes of more samples are wanted."""
        return self._samples < MOST_SAMPLES

    def note(self, index: int, cut: SortedCut, measured: Measured) -> None:
        self._noted[index] = cut, measured

    def check(self, index: int, tokens: Tokens) -> None:
        cut, measured = self._noted.pop(index, (None, []))  # this rank's shard may have ended
        too_long = cut is not None and max(cut.lengths) > tokens.budget
        if self._world.size > 1 and not self._shared:  # only the main rank warns
            too_long = any(self._world.all_gather_object(too_long))
        if too_long:
            self._world.warn(
                f"A sample is longer than the budget of Tokens, {tokens.budget}. It runs as a piece of its own, which "
                "needs more memory than the others. Truncate such samples, or raise the budget."
            )
        if cut is None:
            return
        if callable(tokens.lengths):
            self._gather(zlib.crc32(repr((cut.order, cut.lengths)).encode()), [])
        elif self.measures:
            self._measured += self._gather(0 if self._samples else zlib.crc32(tokens.lengths.tobytes()), measured)
            self._samples += len(cut.order)
            self._judge(tokens.lengths)

    def _gather(self, digest: int, measured: Measured) -> Measured:
        """Ranks that cut a batch differently would miss some of its samples and repeat others."""
        if not self._shared:
            return measured
        digests, parts = zip(*self._world.all_gather_object((digest, measured)), strict=True)
        if len(set(digests)) > 1:
            raise DataError(
                "The lengths of Tokens differ between the ranks, so they would cut a batch differently. Give all the "
                "same data and lengths, and let augmentation draw from the global generators of torch, NumPy or Python."
            )
        return [sample for part in parts for sample in part]

    def _judge(self, lengths: np.ndarray) -> None:
        """Lengths may be in any unit, so only their order is compared: some part must be larger in longer samples."""
        measured = self._measured[:: 1 + len(self._measured) // (2 * MOST_SAMPLES)]
        given = np.array([length for length, _ in measured])
        longer = given[:, None] > 1.3 * given + 1
        telling = min(longer.any(0).sum(), longer.any(1).sum()) >= FEWEST_SAMPLES // 2 or not np.ptp(lengths)
        if not telling or len(given) < FEWEST_SAMPLES:
            return
        names = [name for name in measured[0][1] if all(name in sizes for _, sizes in measured)]
        columns = {name: np.array([sizes[name] for _, sizes in measured]) for name in names}
        varying = {name: sizes for name, sizes in columns.items() if np.ptp(sizes)}
        fixed = [sizes[0] for name, sizes in columns.items() if name.startswith("len(") and name not in varying]
        if np.ptp(lengths) and max(fixed, default=0) >= lengths.max():  # the samples may be padded already
            return
        for sizes in varying.values():
            if (longer & (sizes[:, None] < sizes)).sum() < 0.4 * (longer & (sizes[:, None] > sizes)).sum():
                return
        # A text may be a file's name, and a part that is never longer than its length may have been cropped.
        suspects = [name for name, sizes in varying.items() if "sample" in name and (sizes > given).any()]
        for name in sorted((name for name in suspects if TEXT not in name), key=lambda name: -varying[name].sum()):
            sizes = varying[name]
            worst = np.abs(sizes * given.mean() - given * sizes.mean()).argmax()
            text = (
                f"The lengths of Tokens do not match the dataset: a sample of length {given[worst]} has {name} = "
                f"{sizes[worst]}, and longer samples are not larger. They must be in the order of the loader's "
                f"dataset, after any shuffle, filter or split. {USE_FUNCTION}"
            )
            if (
                np.isin(sizes, lengths).all() and given.std() / 2 < sizes.std() < 2 * given.std()
            ):  # other samples' lengths
                raise DataError(text)
            if len(given) >= 2 * FEWEST_SAMPLES and sizes.mean() >= given.mean() / 2:
                self._samples = MOST_SAMPLES
                self._world.warn(text)
                return
