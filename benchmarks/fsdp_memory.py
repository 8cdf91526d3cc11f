"""Memory per process under "fsdp" and "ddp": a transformer with AdamW, on CPU processes.

python -m benchmarks.fsdp_memory [--processes 4] [--width 512] [--layers 8]

"State" is the storage behind parameters, gradients and optimizer state just after a step, padding included.
"Peak" is how far the process's resident memory rose from before the model was built, with all that is temporary.
That includes what glibc keeps after it was freed; set MALLOC_MMAP_THRESHOLD_=65536 to count only what is in use.
"""

import argparse
import contextlib
import threading

import psutil
import torch
import torch.nn.functional as F
from torch import nn

import abreast

TARGET = 0.35
VOCABULARY, LENGTH = 2000, 16


def build(width, layers):
    blocks = (nn.TransformerEncoderLayer(width, 8, 4 * width, 0.0, batch_first=True) for _ in range(layers))
    return nn.Sequential(nn.Embedding(VOCABULARY, width), *blocks, nn.Linear(width, VOCABULARY))


def step(model, tokens):
    return F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())


def stored_bytes(tensors):
    storages = (getattr(tensor, "_local_tensor", tensor).untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@contextlib.contextmanager
def resident_sizes():
    process, over = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def sample():
        while not over.wait(0.002):
            sizes.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield sizes
    finally:
        over.set()
        sampler.join()


def train(strategy, width, layers):
    with torch.device("meta" if strategy == "fsdp" else "cpu"):
        model = build(width, layers)
    optimizer = torch.optim.AdamW(model.parameters())
    engine = abreast.Engine(model, optimizer, step, strategy=strategy, seed=0)
    tokens = torch.randint(VOCABULARY, (engine.world.size, LENGTH), generator=torch.Generator())
    for batch in engine.batches([tokens] * 2):
        engine.update(batch)
    parameters = list(model.parameters())
    moments = [value for state in optimizer.state.values() for value in state.values()]
    return stored_bytes([*parameters, *(parameter.grad for parameter in parameters), *moments])


def measure(strategy, width, layers):
    train(strategy, 8, 1)  # so that what the first run imports is not counted
    with resident_sizes() as sizes:
        state = train(strategy, width, layers)
    return state, max(sizes) - sizes[0]


def compare(processes, width, layers):
    """For each strategy, the largest state and peak of any process, in bytes."""
    found = {name: abreast.launch(measure, name, width, layers, devices=processes) for name in ("ddp", "fsdp")}
    return {name: tuple(map(max, zip(*ranks, strict=True))) for name, ranks in found.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("processes", 4), ("width", 512), ("layers", 8)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in build(options.width, options.layers).parameters())
    found = compare(options.processes, options.width, options.layers)
    print(f"{size / 1e6:.1f}M parameters on {options.processes} processes\n{'':8}{'state':>12}{'peak':>12}")
    for name, (state, peak) in found.items():
        print(f"{name:8}{state / 2**20:8.0f} MiB{peak / 2**20:8.0f} MiB")
    state, peak = (sharded / whole for sharded, whole in zip(found["fsdp"], found["ddp"], strict=True))
    print(f"{'share':8}{state:12.1%}{peak:12.1%}")
    if options.processes >= 4 and state > TARGET:
        raise SystemExit(f"The state's share is above the target of {TARGET:.0%}.")


if __name__ == "__main__":
    main()
