"""Fine-tunes distilgpt2 on the lines of a text file, with its own tokenizer and collator.

Lines differ in length, so each piece of a batch is weighted by its number of target tokens. With --compare the run is
repeated on one process, and must give the same loss curve, dropout included.
"""

import argparse
from pathlib import Path

import torch
from torch.utils.data import DataLoader, random_split
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

import abreast

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="a UTF-8 text file; a tenth of its lines is held out")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument(
    "--devices",
    type=int,
    default=torch.accelerator.device_count() or 2,
    help="how many accelerators (default: all), or CPU processes if there is none (default: 2)",
)
parser.add_argument("--compare", action="store_true", help="train again on one process and compare the loss curves")
parser.add_argument("--save", type=Path, metavar="FOLDER", help="where to write the tuned model")
options = parser.parse_args()

try:
    text = options.text.read_text(encoding="utf-8-sig")
except OSError as error:
    parser.error(f"cannot read {options.text}: {error.strerror}")
except UnicodeDecodeError as error:
    parser.error(f"{options.text} is not UTF-8 (see byte {error.start}). Save it as UTF-8.")
if "\0" in text:
    parser.error(f"{options.text} holds NUL bytes, as UTF-16 and binary files do. Save it as UTF-8.")
lines = [line.strip() for line in text.splitlines() if line.strip()]

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
# A long line becomes several samples. One of a single token has nothing to predict.
chunks = tokenizer(lines or [""], max_length=128, truncation=True, return_overflowing_tokens=True)["input_ids"]
samples = [{"input_ids": chunk} for chunk in chunks if len(chunk) > 1]
if len(samples) < 10:
    parser.error(f"{options.text} gives {len(samples)} samples of text, and at least 10 are needed.")
train, held_out = random_split(samples, [0.9, 0.1], torch.Generator().manual_seed(0))
collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
train = DataLoader(train, batch_size=8, shuffle=True, collate_fn=collator)
held_out = DataLoader(held_out, batch_size=8, collate_fn=collator)
print(f"{len(samples)} samples, {sum(len(sample['input_ids']) for sample in samples)} tokens")


def step(model, batch):
    return abreast.Output(model(**batch).loss, weight=(batch["labels"][:, 1:] != -100).sum())


class Curve(abreast.callbacks.Logger):
    def __init__(self):
        self.losses = []

    def log(self, record):
        if record["kind"] == "step":
            self.losses.append(record["values"]["loss"])


def fine_tune(devices):
    model, curve = AutoModelForCausalLM.from_pretrained(options.model), Curve()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    # With a fixed micro_batch_size, dropout is the same on any number of devices.
    trainer = abreast.Trainer(
        model, optimizer, step, devices=devices, micro_batch_size=4, clip=1.0, seed=0, callbacks=[curve]
    )
    before = trainer.evaluate(held_out)["loss"]
    after = trainer.fit(train, held_out, steps=options.steps)[-1]["val_loss"]
    print(f"Held-out loss per token: {before:.4f} before, {after:.4f} after")
    if options.save and devices == options.devices:
        model.save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)
    assert after < before, "The model got no better on the held-out lines. Try more text or fewer steps."
    return torch.tensor(curve.losses)


curve = fine_tune(options.devices)
if options.compare:
    difference = (curve - fine_tune(1)).abs().max()
    print(f"Over {len(curve)} steps the losses on {options.devices} and 1 processes differ by at most {difference:.1e}")
    assert difference < 1e-3
