"""Lightning's names for options, with ours."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from abreast import Trainer
from abreast.errors import SetupError

SHORTER_LOADER = "give a shorter loader, for example over a torch.utils.data.Subset"
COUNTS_STEPS = (
    "N counts steps from the run's start, and each epoch's end is validated too. Lightning counts within each epoch, "
    "so the two validate at the same steps only if N divides len(loader). For 0.5, pass len(loader) // 2"
)
OURS = {
    "max_epochs": "use fit(epochs=...)",
    "max_steps": "use fit(steps=...)",
    "min_epochs": "raise the patience of abreast.callbacks.EarlyStopping",
    "min_steps": "raise the patience of abreast.callbacks.EarlyStopping",
    "max_time": "pass abreast.callbacks.TimeLimit in `callbacks`",
    "accelerator": 'use devices="cpu", devices="cuda" or a count',
    "num_nodes": "use `nodes`, or leave it to the launcher",
    "accumulate_grad_batches": "multiply the loader's batch_size by it, and set `micro_batch_size` to the old size",
    "gradient_clip_val": "use `clip`",
    "gradient_clip_algorithm": "use clip=abreast.optim.ClipValue(...) to clip by value",
    "val_check_interval": f"use fit(validate_every=N). {COUNTS_STEPS}",
    "check_val_every_n_epoch": "use fit(validate_every_epochs=...)",
    "num_sanity_val_steps": "use fit(trial_batches=...)",
    "fast_dev_run": "use fit(steps=1)",
    **dict.fromkeys([f"limit_{each}_batches" for each in ("train", "val", "test", "predict")], SHORTER_LOADER),
    "overfit_batches": SHORTER_LOADER,
    "logger": "pass abreast's loggers, such as abreast.callbacks.TensorBoardLogger, in `callbacks`",
    "log_every_n_steps": "leave it out: every step is logged",
    "default_root_dir": "use `run_dir`",
    "enable_checkpointing": "pass a `run_dir` to save checkpoints, or none to save none",
    "ckpt_path": "give from_lightning a `run_dir` and use fit(resume=True), or load the weights into the module first",
    "enable_progress_bar": "use `progress`",
    "enable_model_summary": "leave it out: no summary of the layers is printed",
    "return_predictions": "pass on_batch=... to keep nothing",
    "deterministic": "call torch.use_deterministic_algorithms(True), or use `bitwise`",
    "benchmark": "set torch.backends.cudnn.benchmark",
    "detect_anomaly": "call `fit` inside torch.autograd.detect_anomaly()",
    "inference_mode": "leave it out: `with torch.enable_grad():` works in every step",
    "sync_batchnorm": "call abreast.sync_batchnorm(module) first",
    "use_distributed_sampler": "leave it out: each batch is cut between the processes",
    "reload_dataloaders_every_n_epochs": "call `fit` again with the next total of epochs",
    "profiler": "pass abreast.callbacks.Profile in `callbacks`",
    "plugins": "use `precision` and `strategy`",
    "enable_autolog_hparams": "call save_hyperparameters(logger=False) to keep `hparams` from the loggers",
    "model_registry": "upload what `export` writes",
    "barebones": "use progress=False",
}
FROM_THE_MODULE = {
    **dict.fromkeys(["optimizer", "scheduler"], "configure_optimizers"),
    **dict.fromkeys(["step", "every"], "training_step"),
    "eval_step": "validation_step",
}
PRECISIONS = {"32-true": "fp32", "64-true": "fp64", "16-mixed": "fp16", "bf16-mixed": "bf16", "16-true": "O3"}
OLD_PRECISIONS = {"32": "fp32", "64": "fp64", "16": "fp16"}


def check_names(options: Mapping[str, Any], function: Callable[..., Any]) -> None:
    """Refuses the options that `function` does not have."""
    known = list(inspect.signature(function).parameters)[1:]
    for name in options:
        if name not in known and name in OURS:
            raise TypeError(f"`{name}` is an option of Lightning's Trainer. In abreast, {OURS[name]}.")
        if name not in known and name in inspect.signature(Trainer.fit).parameters and function is Trainer.__init__:
            raise TypeError(f"`{name}` is an option of `fit`. Write fit({name}=...).")
        if name not in known:
            raise TypeError(f"There is no option `{name}`. The options are {', '.join(known)}.")


def check_values(options: Mapping[str, Any]) -> None:
    for name in options.keys() & FROM_THE_MODULE.keys():
        raise TypeError(f"from_lightning takes no `{name}`, since the module's {FROM_THE_MODULE[name]} gives that.")
    if ours := (PRECISIONS | OLD_PRECISIONS).get(str(precision := options.get("precision"))):
        raise SetupError(f"precision={precision!r} is Lightning's name. Use precision={ours!r}.")
    if options.get("execution", "eager") != "eager":
        raise SetupError("from_lightning reads what each step logs, so it needs execution='eager'. Leave that out.")
    for each in options.get("callbacks", ()):
        if any(base.__module__.startswith(("lightning.", "pytorch_lightning.")) for base in type(each).__mro__):
            raise SetupError(
                f"{type(each).__name__} belongs to Lightning's Trainer, and `callbacks` takes abreast's: Checkpoint, "
                "EarlyStopping, the loggers, or your own subclass of abreast.callbacks.Callback."
            )


def precision_name(precision: object) -> str:
    """Lightning's name for one of our precisions."""
    names = {ours: theirs for theirs, ours in PRECISIONS.items()} | {"bf16-true": "bf16-true", "O0": "32-true"}
    name = str(getattr(precision, "name", precision))
    return names.get(name, "bf16-mixed" if name.startswith("bf16") else "16-mixed")
