"""Taking a fit back to its newest checkpoint, and saying which of the script's choices that overrules."""

from __future__ import annotations

from typing import Any

from abreast.base_model import check_base, with_base
from abreast.callbacks.stopping import EarlyStopping
from abreast.checkpoint.manager import CheckpointManager
from abreast.optim.schedules import settings_of, strays_from_its_rates
from abreast.run import Run
from abreast.state import TrainState


def resume(run: Run, checkpoints: CheckpointManager, unsaved: bool) -> tuple[str | None, dict[str, Any] | None]:
    """Returns what to tell the user, or None if nothing was loaded, and what a failure had left unfinished.

    With `unsaved`, the state is that of a call whose last checkpoint could not be written.
    """
    state = run.engine.state
    live = {**state.named_parameters(), **state.model.weights()}
    if (saved := checkpoints.newest(live, mapped=not state.model.loads_in_its_own_way())) is None:
        return None, None
    if unsaved and saved["cursor"]["step"] <= state.step:
        return None, None
    # After a call that ended on this checkpoint, the objects are that plus whatever the script has changed since.
    if state.at_goal and saved["cursor"]["step"] == state.step:
        for callback in state.config.callbacks:
            if isinstance(callback, EarlyStopping):
                callback.undo_restore(run, with_base(state, saved))
        return None, None
    choices, schedules = _choices(state), _schedules(state)
    check_base(state, saved)
    run.engine.load_state_dict(with_base(state, saved))
    run.logs = state.history[-1] if state.history else {}
    notes = _about_schedules(state, schedules)
    if "bitwise" in saved and not state.config.bitwise:
        notes.append("The run had bitwise=True and goes on without it. To keep its bits, resume with bitwise=True.")
    for note in notes:
        run.world.warn(note)
    if _choices(state) != choices:
        notes.insert(0, "The checkpoint's learning rates, weight decay and frozen layers replace the script's.")
    return " ".join([f"Resumed from step {state.step}.", *notes]), saved.get("emergency")


def _choices(state: TrainState) -> list[Any]:
    """What people edit in a script before they resume."""
    groups = [group for optimizer in state.optimizers.values() for group in optimizer.param_groups]
    rates = [float(group.get("initial_lr", group.get("lr")) or 0) for group in groups]
    decays = [decay for group in groups if isinstance(decay := group.get("weight_decay"), (int, float))]
    return [*rates, *decays, *(parameter.requires_grad for parameter in state.module.parameters())]


def _schedules(state: TrainState) -> dict[tuple[str, str], Any]:
    return {(name, key): value for name, each in state.schedules.items() for key, value in settings_of(each).items()}


def _about_schedules(state: TrainState, scripts: dict[tuple[str, str], Any]) -> list[str]:
    notes, saved = [], _schedules(state)
    if changed := sorted(key for key in saved.keys() & scripts.keys() if saved[key] != scripts[key]):
        differences = "; ".join(f"{key[1]} is {saved[key]!r} there and {scripts[key]!r} here" for key in changed)
        notes.append(
            f"The checkpoint's schedule replaces the script's: {differences}. To change a schedule in the middle of a "
            "run, set the scheduler's attributes in a callback's on_fit_start. To follow the new one throughout, "
            "start a new run."
        )
    if any(map(strays_from_its_rates, state.schedules.values())):
        notes.append(
            f"The script's LambdaLR gives another rate for step {state.step} than the run had. Its function is not in "
            "the checkpoint, so the rate jumps to the script's schedule after the next step. To avoid that, resume "
            "with the function and the number of steps that the run began with."
        )
    return notes
