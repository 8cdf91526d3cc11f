"""The calling process's part: the references, the launches, and the verdict."""

from __future__ import annotations

import copy
import dataclasses
import math
from typing import Any

import torch

from abreast import comm
from abreast.building import UserObjects
from abreast.data.checks import check_data
from abreast.data.transfer import to_device
from abreast.errors import SetupError, check_count
from abreast.launcher import Plan, plan_for, run_workers
from abreast.launcher.serialization import serialize, with_carrier
from abreast.placement import CPU
from abreast.state import TrainState, saving, takeover
from abreast.strategies import FSDP, resolve
from abreast.strategies.needs import Needs
from abreast.update.planning import timeout_of
from abreast.verify import compare, logs
from abreast.verify.compare import TOLERANCES, Difference, Tolerance
from abreast.verify.copies import Originals
from abreast.verify.diagnosis import UNREPEATABLE, Diagnosis, Findings, References, check_resume, pieces_in
from abreast.verify.draws import PATTERNS
from abreast.verify.hashes import Hashed, run_hashed, with_hashes
from abreast.verify.lab import Lab, failure
from abreast.verify.loops import run_engine
from abreast.verify.traces import LOSS
from abreast.verify.trial import Record, Setup, Trial, headline, trial_settings
from abreast.verify.verdict import NEED_FIXED_PIECES, TOLERATED, Cause, Verdict, advice, paragraphs, place_of

LEFT_OUT: dict[str, Any] = {
    **dict.fromkeys(("eval_step", "metrics", "eval_metrics", "average", "run_dir", "nodes")),
    **{"strategy": "ddp", "callbacks": (), "restarts": 0, "compile": False, "execution": "eager", "max_skips": 1 << 30},
    "activation_checkpointing": (),
    "bitwise": False,
}


def verify(
    given: UserObjects,
    state: TrainState,
    data: Any,
    *,
    plan: Plan,
    steps: int,
    devices: Any,
    unbuilt: UserObjects | None = None,
) -> Verdict:
    """Everything runs on copies, so nothing of the caller's changes.

    `plan` is the Trainer's, and `unbuilt` is what the Trainer got, where `given` is what it has built from that.
    """
    check_count("steps", steps)
    config = state.config
    if given.optimizer is None or not config.steps:
        raise SetupError("`verify` needs an optimizer and a step: Trainer(model, optimizer, step).")
    check_data(data)
    several = _plan_several(plan, devices)
    real = Setup(None if config.auto_size else state.micro_batch_size)
    for_workers: dict[str, Any] = {}
    if unbuilt and unbuilt.built_in_workers:  # as in `fit`, since a constructor may set something outside the model
        for_workers = {**unbuilt._asdict(), "trained so far": to_device(saving.state_dict(state, user=False), CPU)}

    def parts_in(width: int) -> dict[str, Any]:
        options = dataclasses.replace(config, **LEFT_OUT, seed=state.seed, precision="fp64" if width == 8 else "fp32")
        # The user's objects come first and by name, so that one which cannot be sent is named in the error.
        users = {**given._asdict(), "step": config.steps, "stateful": config.stateful, "data": data}
        return {**users, "options": options, "steps": steps, "tolerance": TOLERANCES[width]}

    launch = {"timeout": timeout_of(config), "keep_shared": ["data"]}
    if config.bitwise:  # first, so that what the mode refuses is refused here too
        kept = {name: getattr(config, name) for name in ("bitwise", "strategy", "activation_checkpointing")}
        options = dataclasses.replace(config, **LEFT_OUT | kept, seed=state.seed)
        parts = parts_in(4) | {"options": options, "arithmetic": state.arithmetic}
        hashed = run_hashed(parts, comm.alone(several.devices[0]))
        sent = {**parts, **for_workers, "halfway": to_device(hashed.halfway, CPU)}
        (others, *_) = run_workers(several, _hash_in_process, sent, **launch)  # type: ignore[arg-type]

    notes, parts = [], parts_in(8)
    try:
        references = _references(parts, for_workers, real, several.devices[0])
    except Exception as error:  # if float64 is not the reason, it comes again
        notes.append(f"It failed in float64, so it ran in the model's own precision. ({headline(error)})")
    if notes:
        widths = [p.element_size() for p in state.module.parameters() if p.is_floating_point()]
        parts = parts_in(min(4, max(2, min(widths, default=4))))
        references = _references(parts, for_workers, real, several.devices[0])
    one = references.one
    if not any(record.gradients for record in one):
        raise SetupError("`verify` has nothing to compare: every step was skipped, as not finite or of weight 0.")

    sent = {**parts, **for_workers, "references": references}
    found, *_ = run_workers(several, _diagnose, sent, **launch)  # type: ignore[arg-type]
    name = config.strategy if isinstance(config.strategy, str) else type(config.strategy).__name__
    if plan.needs.device_kind or plan.needs.transport not in ("auto", "shm", "torch"):
        notes.append(f'It ran the strategy "ddp", so it says nothing about {plan.strategy!r}.')
    elif name not in ("auto", "ddp") or not isinstance(config.strategy, str):
        notes += _check_strategy(parts, for_workers, config.strategy, repr(name), several, references, found)
    if all(record.count == 1 for record in found.several):
        notes.append("No batch was cut into several pieces, so only one process had work.")
    verdict = _verdict(found, one, len(several.devices), real.micro_batch_size is not None, parts["tolerance"], notes)
    if found.logs != {}:
        report = f"{verdict.report}\n{paragraphs(logs.explained(found.logs) if found.logs else logs.UNDECIDED)}"
        verdict = dataclasses.replace(verdict, report=report, differing_logs=tuple(found.logs or ()))
    return with_hashes(verdict, hashed, *others) if config.bitwise else verdict


def _plan_several(plan: Plan, devices: Any) -> Plan:
    if devices is None:
        own = plan.starts and plan.device_kind in ("cpu", "cuda", "xpu")
        devices = list(plan.devices) if own and len(plan.devices) > 1 else [torch.device("cpu")] * 2
    several = None if plan.cluster and plan.cluster.size > 1 else plan_for(devices, Needs())
    if several is None or several.cluster:
        raise SetupError("`verify` starts its own processes. Run it with plain python, outside any launcher.")
    if several.workers != "processes":
        raise SetupError(f"`verify` compares one process with several, so devices={devices!r} will not do. Try 2.")
    return several


def _settings(parts: dict[str, Any], device: torch.device) -> Any:
    return trial_settings(parts["options"].precision == "fp64", device)


def _references(parts: dict[str, Any], for_workers: dict[str, Any], real: Setup, device: torch.device) -> References:
    """They run in this process, as the user's own loop would, so that what fails to reach the workers shows."""
    lab = Lab(parts, comm.alone(device))
    if not lab.originals.complete:  # says what cannot be sent, before any of it is used up
        serialize(with_carrier({**parts, **for_workers})).close()
        try:
            serialize(with_carrier(parts)).close()
        except SetupError as error:
            raise SetupError(
                "`verify` runs on copies of the built model, optimizer and scheduler, and one of them cannot be "
                "pickled. `fit` does not need that. Verify a model without the part that the error above names."
            ) from error
    with _settings(parts, device):
        one = lab.as_it_is(real)
        for draws in (*PATTERNS, "same"):
            if not failure(plain := lab.plain(quiet := real._replace(draws=draws))):
                break
    return References(one, plain, quiet)


def _built(parts: dict[str, Any]) -> dict[str, Any]:
    """A model that came as a function is built, and takes the caller's present weights."""
    if (trained := parts.pop("trained so far", None)) is None:
        return parts
    state = TrainState(parts["options"])
    takeover.take_over(state, trained)
    built = UserObjects(parts["model"], parts["optimizer"], parts["scheduler"]).attach_to(state)
    return {**parts, **built._asdict()}


def _diagnose(parts: dict[str, Any]) -> Findings | None:
    world, references = comm.current(), parts.pop("references")
    assert world is not None
    parts = _built(parts)
    with _settings(parts, world.device):
        found = Diagnosis(Lab(parts, world), parts, references).findings()
    return found if world.is_main else None


def _hash_in_process(parts: dict[str, Any]) -> tuple[Hashed, Hashed]:
    world, halfway = comm.current(), parts.pop("halfway")
    assert world is not None
    parts = _built(parts)
    return run_hashed(parts, world), run_hashed(parts, world, halfway) if halfway else Hashed({}, {})


# The Trainer's own strategy


def _check_strategy(
    parts: dict[str, Any],
    for_workers: dict[str, Any],
    given: object,
    name: str,
    several: Plan,
    references: References,
    found: Findings,
) -> list[str]:
    """Adds to `found` how it differs from "ddp", or returns a note."""
    strategy, tolerance, device = resolve(given), parts["tolerance"], several.devices[0]
    if isinstance(strategy, FSDP):
        strategy.check_ranks(len(several.devices))
        strategy = copy.copy(strategy)
        strategy.weights = []  # the copies have them
    plan = plan_for(list(several.devices), strategy.needs)
    parts = {**parts, "strategy": strategy, "setup": Setup(references.quiet.micro_batch_size)}
    launch: dict[str, Any] = {"timeout": timeout_of(parts["options"]), "keep_shared": ["data"]}
    if threads := plan.workers == "threads":  # rank 0 trains the objects that it is given
        with _settings(parts, device), Originals(parts, device, expendable=False).copy() as copies:
            (records, unresumed, detail), *_ = run_workers(plan, _run_in_thread, copies, **launch)
    else:
        (records, unresumed, detail), *_ = run_workers(plan, _run_in_process, {**parts, **for_workers}, **launch)
    if detail and not found.from_resumed and all(cause.name != "resume" for cause in found.causes):
        found.from_resumed = unresumed
        found.causes.append(Cause("resume", detail=f"under {name}, {detail}"))
    # Threads race for the host's generators, and a few steps may go well by chance.
    racing = threads and any(piece.drew_on_host for piece in pieces_in(references.plain))
    if not (gap := compare.differences(found.several, records, tolerance)) and not racing:
        return [f'The strategy {name} gives the same as "ddp".']
    # With several ranks to a replica there are fewer pieces, which matters if the process count does.
    other_pieces = strategy.model_parallel_size != 1 and found.from_one
    if other_pieces or any(cause.name in UNREPEATABLE for cause in found.causes):
        return [f"The strategy {name} can be judged only once that is mended."]
    found.from_strategy = gap
    found.causes.append(Cause("strategy", detail=name, variant="threads" * threads))
    return []


def _run_in_process(parts: dict[str, Any]) -> tuple[list[Record], list[Difference], str]:
    world = comm.current()
    assert world is not None
    parts = _built(parts)
    with _settings(parts, world.device):
        lab = Lab(parts, world, parts["strategy"])
        records = lab.as_it_is(parts["setup"])
        return records, *check_resume(lab, parts["setup"], records, parts["tolerance"])


def _run_in_thread(parts: dict[str, Any]) -> tuple[list[Record], list[Difference], str]:
    world = comm.current()
    assert world is not None
    return run_engine(Trial(parts, parts["setup"], world), parts["strategy"]), [], ""


# The verdict


def _verdict(
    found: Findings, one: list[Record], count: int, fixed: bool, tolerance: Tolerance, notes: list[str]
) -> Verdict:
    # What fixed pieces cannot mend comes first, and otherwise what acts earliest in the step.
    causes = sorted(found.causes, key=lambda cause: (cause.name in NEED_FIXED_PIECES, cause.when or (math.inf,)))
    causes = list({cause.explained(): cause for cause in causes}.values())
    names = tuple(dict.fromkeys(cause.name for cause in causes))
    agree = not found.from_one and "strategy" not in names
    equals_plain = False if found.from_plain or "strategy" in names else None if found.undecided else True
    remedies = advice(set(names), found.remedies, fixed)
    if equals_plain is None:
        notes = [f"Whether the run equals a plain loop is not known. {found.undecided}", *notes]
    elif equals_plain:
        notes = ["The run equals a plain loop over uncut batches, apart from any random numbers.", *notes]
    unequal = ["The run does not equal a plain loop over uncut batches."] if equals_plain is False else []

    if agree and set(names) <= set(TOLERATED):
        steps, largest = len(one), compare.largest(one, found.several, tolerance)
        apart = f"differ by {largest:.0e} at most" if largest else "are identical"
        head = f"The results agree: {steps} step{'s' * (steps > 1)} on 1 process and on {count} {apart}."
        because = [f"Because: {cause.explained()}" for cause in causes]
        report = paragraphs(head, *unequal, *because, *remedies, *notes)
        return Verdict(True, count, steps, largest, report=report, equals_plain=equals_plain, causes=names)

    unseen = "The run cannot be resumed." if agree else "The run cannot be repeated."
    head, gap, sides = next((each for each in _comparisons(found, count) if each[1]), (unseen, [], ("", "")))
    site = causes[0].site
    report = paragraphs(
        head,
        *([_seen(gap[0], f", starting in {place_of(site)}" * (site != LOSS), sides)] if gap else []),
        *(unequal if not agree else []),
        *(f"{'Also' if k else 'Likely cause'}: {cause.explained()}" for k, cause in enumerate(causes)),
        *remedies,
        *notes,
    )
    step, largest = (gap[0].step + 1, max(each.size for each in gap)) if gap else (None, math.inf)
    layer = site.layer or (gap[0].name.rpartition(".")[0] if gap else None) or None
    return Verdict(agree, count, step or len(one), largest, step, layer, names[0], report, equals_plain, names)


def _comparisons(found: Findings, count: int) -> list[tuple[str, list[Difference], tuple[str, str]]]:
    """For each, the report's first line if it fails, its differences, and its two sides."""
    agreeing = f"1 process and {count} agree, but"
    return [
        (f"The results differ between 1 process and {count}.", found.from_one, ("on 1 process", f"on {count}")),
        ("The results differ between the strategies.", found.from_strategy, ('under "ddp"', "under the Trainer's")),
        (
            f"{agreeing} the run does not equal a plain loop over uncut batches.",
            found.from_plain,
            ("in the plain loop", "in the run"),
        ),
        (f"{agreeing} a resumed run differs from an unbroken one.", found.from_resumed, ("unbroken", "resumed")),
    ]


def _seen(difference: Difference, start: str, sides: tuple[str, str]) -> str:
    name, by = repr(difference.name), f"differs by {difference.size:.2g} (relative)"
    one, other = difference.values
    seen = {
        "size": f": the batch has {one} samples {sides[0]} and {other} {sides[1]}",
        "gradient": f"{start}: the gradient of {name} {by}",
        "loss": f"{start}: the loss is {one:.7g} {sides[0]} and {other:.7g} {sides[1]}",
        "buffer": f": the buffer {name} {by}",
        "weight": f": the updated {name} {by}",
    }
    return f"First in step {difference.step + 1}{seen[difference.kind]}."
