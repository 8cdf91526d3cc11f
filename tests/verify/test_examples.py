"""`abreast verify` passes on every example that has a Trainer."""

import signal
from pathlib import Path

import pytest
import torch

from abreast.cli import main

pytestmark = pytest.mark.backend

EXAMPLES = Path(__file__).parents[2] / "examples"
SCRIPTS = sorted(path for path in EXAMPLES.rglob("*.py") if "Trainer(" in path.read_text(encoding="utf-8"))


def small_gpt2(folder):
    """The arguments of the language model's example."""
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    words = ["Zoe", "rows", "home", "to", "the", "far", "bank"]
    paragraphs = [" ".join((words * 2)[first : first + count]) for first in range(7) for count in range(2, 6)]
    (folder / "text.txt").write_text("\n\n".join(paragraphs))
    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: k for k, w in enumerate(["end", *words])}, "end"))
    vocabulary.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token="end").save_pretrained(folder)
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return [str(folder / "text.txt"), "--model", str(folder), "--devices", "2", "--held-out", "2"]


ARGUMENTS = {"language_model.py": small_gpt2, "train.py": lambda folder: [str(folder / "run")]}


QUICK = {"contrastive.py", "detection.py", "digits.py", "gan.py", "segmentation.py", "train.py"}


def case(script):
    return pytest.param(script, id=script.name, marks=[pytest.mark.backend] * (script.name not in QUICK))


@pytest.mark.parametrize("script", [case(script) for script in SCRIPTS])
def test_an_example_passes(script, tmp_path, capsys):
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])  # the one for Slurm blocks a signal
    try:
        with torch.random.fork_rng(devices=[]):
            code = main(["verify", str(script), *ARGUMENTS.get(script.name, lambda _: [])(tmp_path)])
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    printed = capsys.readouterr()
    assert code == 0 and "The run equals a plain loop" in printed.out and "own precision" not in printed.out, printed
