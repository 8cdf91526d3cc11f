"""What `verify` found, and how it is put into words."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass

SET_MICRO = "Set micro_batch_size to a number, so that the pieces are the same on any number of processes"

CAUSES = {
    "batchnorm": "BatchNorm with no micro_batch_size. {Place} normalises each piece by that piece's own statistics. "
    f"{SET_MICRO}, or call abreast.sync_batchnorm(model).",
    "dropout": "Dropout or other randomness with no micro_batch_size. {Place} draws random numbers, which follow the "
    f"piece. {SET_MICRO}.",
    "augmentation": "Random augmentation with no micro_batch_size. The dataset draws random numbers, which follow the "
    f"piece. {SET_MICRO}.",
    "private generator": "A private random generator, or other state that changes with each call. {Place} gives "
    "another result when run again with the same seeds. Draw from the global generators of torch, NumPy or Python, "
    "which abreast seeds for each piece, and take counts from abreast.position().",
    "weight": "A token or class-weighted loss with no weight, or with a wrong one. The loss is a mean, but not over "
    "what the pieces are weighted by: {detail}. Return abreast.Output(loss, weight=...) with the number of target "
    "tokens, or the sum of the targets' class weights.",
    "sum": "The loss is a sum over the piece, not a mean. Return a mean, as reduction='mean' does.",
    "loss": "The loss mixes samples (as a contrastive loss or a batch Dice does), or adds terms with different "
    f"normalisers. {SET_MICRO}, or compute it on abreast.world().all_gather(...) of its inputs.",
    "layer": "{Place} mixes samples: what it makes of one depends on the others in its piece. "
    f"{SET_MICRO}, or gather its input with abreast.world().all_gather.",
    "collate": "The collate function mixes samples, or draws random numbers, and it gets one piece at a time. "
    f"{SET_MICRO}.",
    "padding": "The collate function pads each piece to its own length, and the padding affects the loss (or else the "
    "loss mixes samples). Mask the padding in the model and the loss, or pad to a fixed length.",
    "batches": "The pieces do not add up to the batch. Check that the data is the same in every process, and that "
    "its samples lie along the first axis; if they do not, say how to cut it with abreast.data.Batches.",
    "sharded": "The data is already sharded, so the global batch is the union of the processes' batches. Remove the "
    "DistributedSampler or Sharded: abreast shares out each batch itself.",
    "buffer": "The buffer {detail} is a queue or a counter, or is updated from each piece's own statistics. Buffers "
    f"are averaged over the pieces. {SET_MICRO}.",
    "process": "Something depends on the processes rather than on the pieces: a gather or sync_batchnorm while a batch "
    "takes several rounds (leave micro_batch_size out), a use of the world's rank or size, or state that the step or "
    "the optimizer keeps between calls.",
}


@dataclass(frozen=True, repr=False)
class Verdict:
    """What `Trainer.verify` found. It is true if the results agree, and `str` gives the report.

    Attributes:
        agree: Whether one process and several gave the same results.
        processes: How many the several were.
        steps: How many steps were compared.
        difference: The largest relative difference, in the first step that differs or else in all.
        step: The first step that differs, from 1.
        layer: The first layer whose output differs, or else the first whose gradient or buffer does.
        cause: A short name for the likely cause. docs/verify.md lists them.
        report: All of this in words, with the remedy.
    """

    agree: bool
    processes: int
    steps: int
    difference: float
    step: int | None = None
    layer: str | None = None
    cause: str | None = None
    report: str = ""

    def __bool__(self) -> bool:
        return self.agree

    def __repr__(self) -> str:
        return self.report


def paragraphs(*texts: str) -> str:
    fill = textwrap.TextWrapper(100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False).fill
    return "\n".join(map(fill, texts))
