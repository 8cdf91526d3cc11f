"""Memory per process under "fsdp" and "ddp": fine-tuning a Llama with AdamW, on CPU processes.

python -m benchmarks.fsdp_memory [--processes 4] [--width 768] [--layers 12]

One script loads the pretrained weights, trains two steps and saves. A second resumes, trains two more, saves and
exports. "Peak" is the largest resident memory of any process of either, the caller included, less that of the same
scripts with a model of almost no size. "State" is the storage behind a rank's parameters, gradients and moments.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

import abreast
from abreast.strategies import FSDP

STATE_LIMIT, PEAK_LIMIT = 0.35, 0.40
VOCABULARY, LENGTH = 8000, 16


def pretrain(folder, width, layers):
    sizes = {"hidden_size": width, "intermediate_size": 8 * width // 3, "num_hidden_layers": layers}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=4, **sizes))
    model.save_pretrained(folder)
    return model.num_parameters()


class State(abreast.callbacks.Callback):
    def on_step_end(self, run):
        parameters = list(run.model.parameters())
        moments = [value for state in run.engine.optimizers[""].state.values() for value in state.values()]
        tensors = [*parameters, *(parameter.grad for parameter in parameters), *moments]
        storages = (getattr(tensor, "_local_tensor", tensor).untyped_storage() for tensor in tensors)
        own = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        self.bytes = max(run.world.all_gather_object(own))


def fine_tune(strategy, processes, folder, steps):
    def build():
        if strategy == "ddp":
            return AutoModelForCausalLM.from_pretrained(folder / "base")
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder / "base"))

    trainer = abreast.Trainer(
        build,
        lambda model: torch.optim.AdamW(model.parameters()),
        lambda model, tokens: model(tokens, labels=tokens).loss,
        devices=["cpu"] * processes,
        strategy=FSDP(weights=folder / "base") if strategy == "fsdp" else strategy,
        run_dir=folder / strategy,
        callbacks=[state := State(), abreast.callbacks.Checkpoint(every=1, keep=1, best=False)],
        progress=False,
    )
    tokens = torch.randint(VOCABULARY, (processes, LENGTH), generator=torch.Generator())
    trainer.fit([tokens] * 4, steps=steps, resume=True)
    if steps == 4:
        trainer.export(folder / f"{strategy}-export")
    (folder / "state.json").write_text(json.dumps(state.bytes))


def peak_of(*arguments):
    """Of a script's processes. The kernel keeps each one's, so only a process's last moments can be missed."""
    peaks = [0]
    with psutil.Popen([sys.executable, "-m", "benchmarks.fsdp_memory", "--script", *map(str, arguments)]) as script:
        while script.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                for process in (script, *script.children(recursive=True)):
                    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
                    peaks += [int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM")]
            time.sleep(0.02)
    if script.returncode:
        raise subprocess.CalledProcessError(script.returncode, arguments)
    return max(peaks)


def measure(processes, width, layers):
    """The model's number of parameters, and for each strategy the state and the peak in bytes."""
    with tempfile.TemporaryDirectory() as name:
        folder, found = Path(name), {}
        size = pretrain(folder / "base", width, layers)
        for strategy in ("ddp", "fsdp"):
            peak = max(peak_of(strategy, processes, folder, steps) for steps in (2, 4))
            found[strategy] = json.loads((folder / "state.json").read_text()), peak
    return size, found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("processes", 4), ("width", 768), ("layers", 12)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--script", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.script:
        strategy, processes, folder, steps = options.script
        fine_tune(strategy, int(processes), Path(folder), int(steps))
        return
    _, empty = measure(options.processes, 8, 1)
    size, found = measure(options.processes, options.width, options.layers)
    found = {name: (state, peak - empty[name][1]) for name, (state, peak) in found.items()}
    print(f"{size / 1e6:.1f}M parameters on {options.processes} processes\n{'':8}{'state':>12}{'peak':>12}")
    for name, (state, peak) in found.items():
        print(f"{name:8}{state / 2**20:8.0f} MiB{peak / 2**20:8.0f} MiB")
    state, peak = (sharded / whole for sharded, whole in zip(found["fsdp"], found["ddp"], strict=True))
    print(f"{'share':8}{state:12.1%}{peak:12.1%}")
    if options.processes >= 4 and (state > STATE_LIMIT or peak > PEAK_LIMIT):
        raise SystemExit(f"The state's share must be at most {STATE_LIMIT:.0%}, and the peak's {PEAK_LIMIT:.0%}.")


if __name__ == "__main__":
    main()
