"""A small Llama on texts of mixed lengths: pieces cut by `Tokens`, beside consecutive ones of the same largest size.

Every side gets the same batches, pads each piece to its own longest text, and must end at the plain loop's weights.
"""

import ast
import contextlib
import dataclasses
import functools
import importlib.util
import random
import re
import statistics
import sysconfig
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import abreast
from abreast.data import Tokens
from benchmarks.speed import sides
from benchmarks.speed.race import Times, process_group, race, show
from benchmarks.speed.sides import Setting, adamw
from benchmarks.speed.works import Work

BATCH, STEPS, BUDGET, LONGEST, WORDS = 64, 5, 1024, 256, 2048
PIECE = BUDGET // LONGEST
"""The most texts in a consecutive piece that is sure to fit the budget."""
PIECES = BATCH // PIECE
REBALANCED = 8
"""Pieces of a batch under Hugging Face's "batch_rebalance", which takes a count and no budget."""
Text = dict[str, Any]


@functools.cache
def _texts(count: int) -> list[Text]:
    """Docstrings of Python's standard library, as words and punctuation. Each knows its batch's number of targets."""
    found = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-m]*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef)):
                found.append(re.findall(r"\w+|\S", ast.get_docstring(node) or "")[:LONGEST])
    chosen = random.Random(0).sample([words for words in found if len(words) > 1], count)
    common = Counter(word for words in found for word in words).most_common(WORDS - 2)
    ids = {word: k for k, (word, _) in enumerate(common, 2)}
    targets = [sum(len(words) - 1 for words in chosen[k : k + BATCH]) for k in range(0, count, BATCH)]
    return [
        {"input_ids": torch.tensor([ids.get(word, 1) for word in words]), "targets": targets[k // BATCH]}
        for k, words in enumerate(chosen)
    ]


def _llama() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, use_cache=False, **sizes))


class _TextWork(Work):
    def dataset(self) -> Any:
        return _texts(self.batch * self.steps)


WORK = _TextWork("1.4M-parameter Llama on docstrings", _llama, _texts, BATCH, STEPS)


def _length(text: Text) -> int:
    return len(text["input_ids"])


def _pad(texts: list[Text]) -> dict[str, Tensor]:
    ids = pad_sequence([text["input_ids"] for text in texts], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def _pad_with_targets(texts: list[Text]) -> dict[str, Any]:
    """The model then divides by the batch's targets, so that the pieces' losses add up to the batch's."""
    return {**_pad(texts), "num_items_in_batch": texts[0]["targets"]}


def _consecutive(texts: list[Text]) -> Iterator[list[Text]]:
    return (texts[k : k + PIECE] for k in range(0, len(texts), PIECE))


def _longest_first(texts: list[Text]) -> Iterator[list[Text]]:
    texts = sorted(texts, key=_length, reverse=True)
    while texts:
        size = BUDGET // _length(texts[0])
        yield texts[:size]
        texts = texts[size:]


def _loop(model: nn.Module, setting: Setting, cut: Callable[..., Any] = _consecutive, **options: Any) -> None:
    wrapped: Any = DistributedDataParallel(model) if setting.size > 1 else model
    optimizer = adamw(model, **options)
    for texts in DataLoader(setting.dataset, BATCH, collate_fn=list):
        optimizer.zero_grad()
        own = list(cut(texts))[setting.rank :: setting.size]
        for piece in own:
            with wrapped.no_sync() if setting.size > 1 and piece is not own[-1] else contextlib.nullcontext():
                (wrapped(**_pad_with_targets(piece)).loss * setting.size).backward()
        optimizer.step()


def _ours(model: nn.Module, setting: Setting) -> None:
    def step(model: nn.Module, piece: dict[str, Tensor]) -> abreast.Output:
        return abreast.Output(model(**piece).loss, weight=(piece["labels"][:, 1:] != -100).sum())

    devices, size = "auto" if setting.size > 1 else ["cpu"], Tokens(BUDGET, _length)
    trainer = abreast.Trainer(model, adamw(model), step, devices=devices, micro_batch_size=size)
    trainer.fit(DataLoader(setting.dataset, BATCH, collate_fn=_pad))


def _transformers(model: nn.Module, setting: Setting, rebalance: bool = False) -> None:
    from transformers import Trainer, TrainingArguments

    texts, pieces = setting.dataset, REBALANCED if rebalance else PIECES
    if rebalance:  # its sampler always shuffles, so the texts are put where that brings them back
        texts = [texts[k] for k in torch.randperm(len(texts), generator=torch.Generator().manual_seed(42)).argsort()]

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH // pieces,
            gradient_accumulation_steps=pieces // setting.size,
            train_sampling_strategy="batch_rebalance" if rebalance else "sequential",
            lr_scheduler_type="constant",
            max_grad_norm=0,
            save_strategy="no",
            report_to="none",
            ddp_find_unused_parameters=False,
        )
        Trainer(model, arguments, _pad, texts, optimizers=(adamw(model, fused=True), None)).train()


def _accelerate(model: nn.Module, setting: Setting) -> None:
    from accelerate import Accelerator

    tool = Accelerator(cpu=True, gradient_accumulation_steps=PIECES // setting.size)
    loader = DataLoader(setting.dataset, PIECE, collate_fn=_pad_with_targets)
    wrapped, optimizer, loader = tool.prepare(model, adamw(model), loader)
    for piece in loader:
        with tool.accumulate(wrapped):
            tool.backward(wrapped(**piece).loss * PIECES)
            optimizer.step()
            optimizer.zero_grad()


def _lightning(model: nn.Module, setting: Setting) -> None:
    library = sides._lightning()

    class Module(library.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, piece: Any) -> Tensor:
            return self.model(**piece).loss * PIECES

        def configure_optimizers(self) -> Any:
            return adamw(self.model)

    options = {"accumulate_grad_batches": PIECES // setting.size, "use_distributed_sampler": False}
    own = [k for k in range(len(setting.dataset)) if k // PIECE % setting.size == setting.rank]
    loader = DataLoader(setting.dataset, PIECE, sampler=own, collate_fn=_pad_with_targets)
    library.Trainer(max_epochs=1, barebones=True, **options, **sides._placement(setting)).fit(Module(), loader)


PEERS = {
    "HF Trainer": ("accelerate", _transformers),
    "HF Trainer, rebalance": ("accelerate", partial(_transformers, rebalance=True)),
    "Accelerate": ("accelerate", _accelerate),
    "Lightning": ("lightning", _lightning),
}


def _race(rounds: int) -> tuple[Times, dict[str, list[int]]]:
    """The times, and the padded size of each side's pieces on all ranks."""
    world, updates, pieces = abreast.world(), {}, {}
    base = "DDP" if world.size > 1 else "plain"
    every = {base: _loop, "hand-tuned": partial(_loop, fused=True), "abreast": _ours}
    every["sorted by hand"] = partial(_loop, cut=_longest_first, fused=True)
    every |= {name: side for name, (package, side) in PEERS.items() if importlib.util.find_spec(package)}

    def observed(name: str, model: nn.Module, setting: Setting) -> None:
        if name not in updates:  # the round that only warms up
            setting = dataclasses.replace(setting, dataset=setting.dataset[:BATCH])
        before, sizes = parameters_to_vector(model.parameters()).detach(), []
        model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: sizes.append(ids[0].numel()))
        every[name](model, setting)
        updates[name], pieces[name] = parameters_to_vector(model.parameters()).detach() - before, sizes

    times = race(WORK, {name: partial(observed, name) for name in every}, rounds)
    for name, update in updates.items():
        error = (update - updates[base]).norm() / updates[base].norm()
        assert error < 1e-3, f"{name} moved the weights otherwise than {base}, by {error:.1e} of the update"
    ranks = world.all_gather_object(pieces)
    return times, {name: [size for rank in ranks for size in rank[name]] for name in every}


def _race_in_worker(rounds: int) -> tuple[Times, dict[str, list[int]]]:
    with process_group():
        return _race(rounds)


def tokens(rounds: int) -> None:
    if not importlib.util.find_spec("transformers"):
        print("transformers is not installed, so the row for Tokens is left out.")
        return
    lengths = list(map(_length, WORK.dataset()))
    print(
        f"\nBatches of {BATCH} texts with {sum(lengths) / STEPS:.0f} tokens (median {statistics.median(lengths):.0f}, "
        f"longest {max(lengths)}), in pieces of at most {BUDGET} padded tokens"
    )
    for run in (_race, lambda rounds: abreast.launch(_race_in_worker, rounds, devices=["cpu", "cpu"])[0]):
        times, pieces = run(rounds)
        show(WORK, times)
        for name, sizes in pieces.items():
            padded = f"{sum(sizes) / STEPS:.0f} padded tokens in {len(sizes) / STEPS:.1f} pieces a step"
            print(f"  {name:22}{padded}, the largest {max(sizes)}", flush=True)
