"""`abreast verify`: runs a script up to its first `fit`, and verifies that Trainer and data in place of training."""

from __future__ import annotations

import argparse
import io
import runpy
import sys
import traceback
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any, NoReturn

from abreast.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=3, metavar="N", help="how many steps to compare (default: 3)")
    parser.add_argument("--devices", type=int, metavar="N", help="how many processes (default: the script's, or 2)")
    parser.add_argument("script", type=Path, help="a Python script that calls Trainer.fit")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own arguments")
    parser.epilog = (
        "The script runs until its first fit, and no further. No weights and no run folder are written. "
        "Exit codes: 0 the verdict is true, 1 it is false, 2 the script could not be verified."
    )


class _Done(BaseException):
    """Unwinds the script, past its `except Exception`."""

    def __init__(self, outcome: Any) -> None:
        self.outcome = outcome


def run(arguments: argparse.Namespace) -> int:
    script = arguments.script
    if not script.is_file():
        raise SetupError(f"There is no script {str(script)!r}.")
    if arguments.steps < 1 or (arguments.devices is not None and arguments.devices < 2):
        raise SetupError("--steps must be at least 1, and --devices at least 2.")

    import abreast

    def verify_instead(trainer: Any, train: Any = None, *_: Any, **__: Any) -> NoReturn:
        try:
            with redirect_stdout(io.StringIO()) as printed:  # the Trainer may print the verdict too
                outcome = trainer.verify(train, steps=arguments.steps, devices=arguments.devices)
            print(printed.getvalue().removesuffix(f"{outcome}\n"), end="")
        except Exception as error:
            outcome = error
        raise _Done(outcome)

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise _Done(
            f"{script} runs its own loop or starts its own processes. Give its model, optimizer and step to a "
            "Trainer, and call trainer.verify(data)."
        )

    outcome: Any = f"{script} ended without calling Trainer.fit, so there was nothing to verify."
    with ExitStack() as undo:
        for owner, name, value in (
            (abreast.Trainer, "fit", verify_instead),
            (abreast.Engine, "__init__", refuse),
            (abreast, "launch", refuse),
            (sys, "argv", [str(script), *arguments.arguments]),
            (sys, "path", [str(script.resolve().parent), *sys.path]),
        ):
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        try:
            runpy.run_path(str(script), run_name="__main__")
        except _Done as done:
            outcome = done.outcome
        except SystemExit as leaving:
            outcome = f"{script} exited ({leaving.code}) before calling Trainer.fit, so there was nothing to verify."
        except Exception:
            traceback.print_exc()
            outcome = f"{script} failed before calling Trainer.fit."
    if isinstance(outcome, (str, Exception)):
        raise SetupError(str(outcome))
    print(outcome)
    return 0 if outcome else 1
