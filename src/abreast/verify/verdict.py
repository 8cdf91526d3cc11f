"""What `verify` found, and how it is put into words."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from abreast.verify.traces import LOSS, Site

RANDOM = ("dropout", "augmentation")
TOLERATED = ("batchnorm", "collate")
"""With a fixed micro_batch_size, the promise is kept though the run does not equal a plain loop."""
NEED_FIXED_PIECES = (*RANDOM, *TOLERATED)

BATCH_LOSS = "Return abreast.BatchLoss(fn, *values) from the step"
CAUSES = {
    "batchnorm": "BatchNorm. {Place} normalises each piece by that piece's own statistics.",
    "dropout": "Dropout or other randomness. {Place} draws random numbers, which follow the piece.",
    "augmentation": "Random augmentation. The dataset draws random numbers, which follow the piece.",
    "collate": "The collate function mixes samples, or draws random numbers, and it gets one piece at a time.",
    "private generator": "A private random generator, or other state that changes with each call. {Place} gives "
    "another result when run again with the same seeds. Draw from the global generators of torch, NumPy or Python, "
    "which abreast seeds for each piece, and take counts from abreast.position().",
    "state": "State in {detail}. The step depends on what an earlier call left there, which may be "
    "another piece's, and which no checkpoint holds. Take counts from abreast.position(). Keep a state for each sample "
    "in a buffer, in the rows from position().offset on, or under Tokens in position().rows.",
    "state/stored": "A step reads {detail}, which an earlier call has stored. Each piece overwrites it, so all get the "
    "last piece's value. Keep it in a buffer with a row for each sample of the batch, and read and write the rows in "
    "abreast.position().rows. docs/recipes/gans.md shows this for a GAN's fakes.",
    "weight": "A token or class-weighted loss with no weight, or with a wrong one. {Loss} is a mean, but not over "
    "what the pieces are weighted by: {detail}. Return abreast.Output(loss, weight=...) with what it is a mean over, "
    "such as the number of target tokens, nodes or boxes, or the sum of the targets' class weights.",
    "sum": "{Loss} is a sum over the piece, not a mean, so its gradient is divided by the number of pieces. Return a "
    "mean, as reduction='mean' does, or keep the sum with abreast.BatchLoss(torch.sum, loss).",
    "loss": "{Loss} mixes samples (as a contrastive loss or a batch Dice does), or adds terms with different "
    f"normalisers. {BATCH_LOSS}, with that loss as `fn`: it then sees the whole batch.",
    "loss/values": "The values that the step gives BatchLoss depend on the cut once they are joined. A piece's mean "
    "does. So do a list of views or layers, since the pieces' lists are chained, and torch.cat([z1, z2]) with chunk(2) "
    "in the function, since the pieces' views then alternate. Give views and layers as a tuple or as separate values, "
    "each with a row for each sample, or sums, and leave all that mixes samples to the function.",
    "layer": "{Place} mixes samples: what it makes of one depends on the others in its piece. "
    f"{BATCH_LOSS}, with that code and all after it in `fn`, which sees the whole batch.",
    "padding": "The collate function pads each piece to its own length, and the padding affects the loss. Mask the "
    "padding in the model and the loss, or pad to a fixed length.",
    "hook": "The losses add up but the gradients do not, so something in the backward pass is not linear, such as a "
    "hook that clips. It sees one piece at a time. Change the batch's gradient with `clip=` instead.",
    "hook/parameter": "A gradient hook on {detail} runs for each piece, not once on the batch's gradient. Remove it, "
    "and do its work in `clip=`, which takes a number, abreast.optim.ClipValue or a function of the parameters.",
    "batches": "The pieces do not add up to the batch. Check that the data is the same in every process, and that "
    "its samples lie along the first axis; if they do not, say how to cut it with abreast.data.Batches.",
    "sharded": "The data is already sharded, so the global batch is the union of the processes' batches. Remove the "
    "DistributedSampler or Sharded: abreast shares out each batch itself.",
    "buffer": "The buffer {detail} is a queue or a counter, or is updated from each piece's own statistics, and the "
    f"pieces' updates do not add up. {BATCH_LOSS} and write it in `fn`, which runs once on the whole batch.",
    "process": "Something depends on the processes or on how the pieces are run: a use of the world's rank or size, a "
    "`backward` function that is not linear, or an optimizer that draws random numbers.",
    "process/rounds": "A gather or sync_batchnorm sees only the pieces of one round, and a batch takes several rounds. "
    "Leave micro_batch_size out, or replace the gather with abreast.BatchLoss, which sees the whole batch.",
    "rounding": "Rounding, which training amplifies, as L-BFGS or a very high learning rate does. When the last bit of "
    "the weights and gradients is changed, the run on one process differs from itself by {detail}. Your own loop is "
    "as sensitive, so this shows no mistake. To check the step function beyond that, verify it with SGD and a low "
    "rate. For the same result on any number of processes, use bitwise=True.",
    "workers": "The workers compute something else than this process does, on the same batch. Something does not "
    "reach them, such as a variable that is set inside a library, or an attribute that a `__getstate__` leaves out. "
    "Give the Trainer a function that builds the model, which then runs in each worker, or set it in a "
    "callback's `setup`. Then verify again, since this may hide other causes.",
    "resume": "A run that is stopped and resumed goes on differently: {detail}. Something that training changes is in "
    "no checkpoint. Keep it in a persistent buffer or in the optimizer's state, or pass its owner in `stateful=`.",
    "bits": "Something in the step, a hook or the optimizer rounds differently in each process or each run: a compiled "
    "function, a library with its own threads, the order of a set of strings, or a value that is cached when it is "
    "first computed. Make it repeatable, or leave `bitwise` out.",
    "strategy": 'The strategy {detail} gives another result than "ddp" on the same devices. Use "ddp", or compare its '
    "`reduce` and `backward` with those of abreast.strategies.Strategy.",
    "strategy/threads": "The replicas of the strategy {detail} are threads, which share the host's random generators "
    'and all that the step refers to. Use "ddp".',
}


class Cause(NamedTuple):
    name: str
    site: Site = LOSS
    when: tuple[int, ...] = ()
    """The step, the task and the site's place in the order of the step."""
    detail: str = ""
    task: str = ""
    variant: str = ""

    def explained(self) -> str:
        place, text = place_of(self.site), CAUSES[f"{self.name}/{self.variant}" if self.variant else self.name]
        loss = f"The loss of {self.task!r}" if self.task else "The loss"
        return text.format(Place=place[0].upper() + place[1:], Loss=loss, detail=self.detail)


def place_of(site: Site) -> str:
    layer = f"layer {site.layer!r}" if site.layer else "the model"
    places = {"batch": "the dataset or collate function", "input": f"the code before {layer}", "loss": "the loss"}
    return places.get(site.side, layer)


def advice(names: set[str], remedies: Mapping[str, Any], fixed: bool) -> list[str]:
    """For the causes that only need the same pieces everywhere. It names the remedies that were tried and worked."""
    said = []
    if "sync_batchnorm" in remedies:
        said.append(
            f"Call abreast.sync_batchnorm(model){' and leave micro_batch_size out' * fixed}. That was tried, and the "
            "run then equals the plain loop."
        )
    if size := remedies.get("micro_batch_size"):
        said.append(
            f"{'Or set' if said else 'Set'} micro_batch_size to a number, so that the pieces are the same on any "
            f"number of processes. That was tried with {size}, and the results then agree."
        )
    if said or fixed or not names & set(NEED_FIXED_PIECES):
        return said
    if names - set(NEED_FIXED_PIECES):
        return ["Mend the first cause, and then verify again."]
    return [
        "Pieces of a fixed size were tried, and did not help. If the step gathers, use abreast.BatchLoss instead; if "
        "it has sync_batchnorm, use plain BatchNorm. Then verify again."
    ]


@dataclass(frozen=True, repr=False)
class Verdict:
    """What `Trainer.verify` found. It is true if the promise is kept, and `str` gives the report.

    That needs the results to agree, and to equal a plain loop's. Only BatchNorm or a collate function that mixes
    samples, with a fixed `micro_batch_size`, may depart from the plain loop in a true verdict.

    Attributes:
        agree: Whether one process and several gave the same results, under "ddp" and the Trainer's own strategy.
        processes: How many the several were.
        steps: How many steps were compared.
        difference: The largest relative difference in the first step that differs. In a true verdict, the largest
            between one process and several.
        step: The first step that differs, from 1.
        layer: The first layer whose output differs, or else the first whose gradient or buffer does.
        cause: The first of `causes`. Like `step` and `layer`, it is None in a true verdict.
        report: All of this in words, with the remedies.
        equals_plain: Whether the run equals a plain loop over uncut batches, apart from its random numbers. It is
            None if that could not be decided, and the report then says why.
        causes: A short name for every cause that was found. docs/verify.md lists them.
        differing_logs: The names in `Output.logs` whose values depend on how the batch is cut. They change no weight,
            so they do not make the verdict false.
    """

    agree: bool
    processes: int
    steps: int
    difference: float
    step: int | None = None
    layer: str | None = None
    cause: str | None = None
    report: str = ""
    equals_plain: bool | None = None
    causes: tuple[str, ...] = ()
    differing_logs: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.agree and self.cause is None

    def __repr__(self) -> str:
        return self.report


def paragraphs(*texts: str) -> str:
    fill = textwrap.TextWrapper(100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False).fill
    return "\n".join(map(fill, texts))
