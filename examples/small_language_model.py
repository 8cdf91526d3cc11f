"""A small transformer learns to predict the next byte of Python's language reference, one line of text to a sample."""

import math
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, random_split

import abreast
from abreast.data import Tokens

torch.manual_seed(0)
PAD, LONGEST, WIDTH = 0, 64, 48

lines = dict.fromkeys(" ".join(line.split()) for text in topics.values() for line in text.splitlines())
samples = [torch.tensor(list(line.encode()[:LONGEST])) for line in lines if len(line) > 1]
train, held_out = random_split(samples, [len(samples) - 128, 128])


def collate(samples):
    return pad_sequence(samples, batch_first=True, padding_value=PAD)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Parameter(torch.zeros(LONGEST, WIDTH))
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, ids):
        length = ids.shape[1]
        # Padding comes last, so the causal mask also hides it from every real token.
        mask = torch.ones(length, length, dtype=torch.bool, device=ids.device).triu(1)
        return self.head(self.block(self.tokens(ids) + self.places[:length], mask, is_causal=True))


def step(model, ids):
    logits, targets = model(ids[:, :-1]), ids[:, 1:]
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=PAD)
    return abreast.Output(loss, weight=(targets != PAD).sum())


model = Transformer()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
trainer = abreast.Trainer(model, optimizer, step, devices=["cpu", "cpu"], micro_batch_size=Tokens(512, len), clip=1.0)
history = trainer.fit(
    DataLoader(train, 16, shuffle=True, collate_fn=collate), DataLoader(held_out, 64, collate_fn=collate), tokens=50_000
)

perplexity = math.exp(history[-1]["val_loss"])
frequencies = torch.cat(samples).bincount() / sum(map(len, samples))
baseline = torch.special.entr(frequencies).sum().exp()
print(f"Held-out perplexity: {perplexity:.1f} (guessing by each byte's frequency gives {baseline:.1f})")
assert perplexity < 0.7 * baseline
