"""Fine-tunes a pretrained language model with LoRA, and no process ever holds it whole.

Kill it and run it again, with any --devices: it goes on from the last checkpoint. In the end it writes the adapter,
which `peft.AutoPeftModelForCausalLM.from_pretrained("runs/lora/adapter")` opens.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader, random_split
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

import abreast
from abreast.callbacks import Checkpoint
from abreast.data import Tokens
from abreast.strategies import FSDP

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, nargs="?", help="a UTF-8 text file (default: Python's language reference)")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
parser.add_argument("--tokens", type=float, default=5e3, help="how many to train on (default: 5e3)")
parser.add_argument("--held-out", type=int, default=32, help="how many samples are not trained on (default: 32)")
parser.add_argument("--bf16", action="store_true", help="keep the base model in bfloat16, as you would on GPUs")
parser.add_argument("--run-dir", type=Path, default="runs/lora", help="for the checkpoints and the adapter")
parser.add_argument(
    "--devices",
    type=int,
    default=torch.accelerator.device_count() or 2,
    help="how many accelerators (default: all), or CPU processes if there is none (default: 2)",
)
options = parser.parse_args()

# Data
try:
    text = options.text.read_text(encoding="utf-8-sig") if options.text else "\n\n".join(topics.values())
except OSError as error:
    parser.error(f"cannot read {options.text}: {error.strerror}")
except UnicodeDecodeError as error:
    parser.error(f"{options.text} is not UTF-8 (see byte {error.start}). Save it as UTF-8.")
if "\0" in text:
    parser.error(f"{options.text} holds NUL bytes, as UTF-16 and binary files do. Save it as UTF-8.")
lines = "\n".join(line.strip() for line in text.splitlines())
paragraphs = list(dict.fromkeys(" ".join(paragraph.split()) for paragraph in lines.split("\n\n")))

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
# A long paragraph becomes several samples. One of a single token has nothing to predict.
chunks = tokenizer(paragraphs, max_length=64, truncation=True, return_overflowing_tokens=True)["input_ids"]
samples = [{"input_ids": chunk} for chunk in chunks if len(chunk) > 1]
if not 0 < options.held_out < len(samples):
    parser.error(f"the text gives {len(samples)} samples, so --held-out must be at least 1 and less than that.")
sizes = [len(samples) - options.held_out, options.held_out]
train, held_out = random_split(samples, sizes, torch.Generator().manual_seed(0))
collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
train = DataLoader(train, batch_size=12, shuffle=True, collate_fn=collator)
held_out = DataLoader(held_out, batch_size=12, collate_fn=collator)

# Model
weights = options.model
if not Path(weights).is_dir():
    weights = snapshot_download(weights, allow_patterns=["model*.safetensors*"])
config = AutoConfig.from_pretrained(options.model)


def build():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if options.bf16 else torch.float32)
        return get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))


def step(model, batch):
    # Samples differ in length, so each piece of a batch is weighted by its number of target tokens.
    return abreast.Output(model(**batch, use_cache=False).loss, weight=(batch["labels"][:, 1:] != -100).sum())


# Training
trainer = abreast.Trainer(
    build,
    lambda model: torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3),
    step,
    devices=options.devices,
    strategy=FSDP(weights=weights),
    precision="bf16-master" if options.bf16 else "fp32",
    # Pieces of similar length need little padding, and any dropout is the same on any number of devices.
    micro_batch_size=Tokens(256, lambda sample: len(sample["input_ids"])),
    clip=1.0,
    seed=0,
    run_dir=options.run_dir,
    callbacks=[Checkpoint(every=2, frozen=False)],
)
before = trainer.evaluate(held_out)["loss"]  # of the base model, since only `fit` resumes
after = trainer.fit(train, held_out, tokens=options.tokens, resume=True)[-1]["val_loss"]
print(f"Held-out loss per token: {before:.4f} before, {after:.4f} after")
trainer.export(options.run_dir / "adapter")
assert after < before, "The model got no better on the held-out samples. Try more text or fewer tokens."
