"""Running cases on XLA's CPU device. Each group gets an interpreter, since XLA cannot be reset or unloaded."""

import importlib
import json
import sys
import traceback
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import abreast
from tests.reference import make_loader, make_sgd, plain_loop
from tests.strategies.matrix import YES, Bench
from tests.support import processes

# These only make compiling several times quicker.
QUICK = (
    "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false "
    "--xla_cpu_parallel_codegen_split_count=1 --xla_llvm_disable_expensive_passes=true"
)


def environment(cores):
    return {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": cores, "XLA_FLAGS": QUICK, "TF_CPP_MIN_LOG_LEVEL": 2}


def command(function, folder):
    return [sys.executable, "-m", __name__, function.__module__, function.__name__, folder]


def in_new_interpreter(function, folder, cores):
    """What `function(folder)` returns, as JSON."""
    processes.run(command(function, folder), env=environment(cores), timeout=220)
    return json.loads(Path(folder, "returned.json").read_text())


def attempt(cases, folder, strategy="xla", **options):
    """By name: YES or a traceback."""
    bench, outcomes = Bench(strategy, Path(folder), torch.float64, 1e-9, options), {}
    for case in cases:
        try:
            case(bench)
            outcomes[case.__name__] = YES
        except Exception:
            outcomes[case.__name__] = traceback.format_exc()
    return outcomes


def assert_passed(case, outcomes):
    for each in outcomes if isinstance(outcomes, list) else [outcomes]:
        assert each[case.__name__] == YES, each[case.__name__]


def ties_loss_module_and_optimizer_state_move_too(bench):
    def build():
        model = nn.Sequential(*bench.model(8), *bench.model()[3:])
        model[4].weight = model[2].weight
        optimizer = make_sgd(model)
        plain_loop(model, optimizer, bench.loader())
        return model, optimizer, nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 4.0], dtype=bench.dtype))

    (model, optimizer, criterion), (expected, its_optimizer, its_criterion) = build(), build()
    batches = [{"x": [x], "y": y} for x, y in bench.loader()]

    def step(model, batch):
        assert batch["x"][0].device.type == "xla"
        return abreast.Output(criterion(model(batch["x"][0]), batch["y"]), weight=criterion.weight[batch["y"]].sum())

    bench.trainer(model, optimizer, step).fit(batches)
    plain_loop(
        expected, its_optimizer, bench.loader(), loss=lambda model, batch: its_criterion(model(batch[0]), batch[1])
    )
    bench.same(model, expected)
    assert model[4].weight is model[2].weight
    for ours, held, theirs in zip(
        model.parameters(), optimizer.param_groups[0]["params"], expected.parameters(), strict=True
    ):
        assert ours is held
        bench.same(optimizer.state[ours], its_optimizer.state[theirs])


class Counting(abreast.callbacks.Callback):
    """Per step: the process's compilations, its reads from the device, and their bytes."""

    def __init__(self):
        self.totals = []

    def on_step_end(self, run):
        from torch_xla.debug import metrics

        run.world.barrier()
        reads, size = (metrics.metric_data(name) or (0, 0) for name in ("TransferFromDeviceTime", "InboundData"))
        self.totals.append((metrics.counter_value("UncachedCompile") or 0, reads[0], size[1]))
        run.world.barrier()


def a_warm_step_compiles_nothing_and_reads_once(bench):
    def step(model, batch):
        x, y = batch
        logits, tokens = model(x), (10 * x[:, 0].abs()).ceil()
        loss = (F.cross_entropy(logits.float(), y, reduction="none") * tokens).sum() / tokens.sum()
        return abreast.Output(loss, logits, y, weight=tokens.sum(), logs={"mean logit": logits.mean()})

    first, *rest = bench.model(dtype=torch.float32)
    model, counting = nn.Sequential(first, nn.BatchNorm1d(8), nn.Dropout(0.2), *rest), Counting()
    optimizer = torch.optim.AdamW(model.parameters())
    bench.trainer(
        model,
        optimizer,
        step,
        scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.93),
        precision="bf16",
        clip=0.01,
        micro_batch_size=4,
        metrics={"accuracy": abreast.metrics.Accuracy(), "f1": abreast.metrics.F1(), "auc": abreast.metrics.AUC()},
        callbacks=[counting],
        run_dir=bench.folder / "counted",
    ).fit(make_loader(16 * 16, 16, torch.float32))
    ranks = abreast.world().size
    assert len(counting.totals) == 16 and counting.totals[0][0] > 0
    for compiled, reads, size in torch.tensor(counting.totals[4:]).diff(dim=0).tolist():
        assert (compiled, reads) == (0, ranks) and 0 < size <= 256 * ranks, counting.totals


if __name__ == "__main__":
    module, name, folder = sys.argv[1:]
    returned = getattr(importlib.import_module(module), name)(Path(folder))
    Path(folder, "returned.json").write_text(json.dumps(returned))
