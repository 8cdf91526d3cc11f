"""A GRU learns to repeat the symbol that it saw two steps ago, by truncated backpropagation through time.

The streams are cut into windows of eight steps. The first two answers of a window lie in the window before, so only a
model that carries its hidden state from batch to batch gets them right.
"""

import torch
import torch.nn.functional as F
from torch import nn

import abreast

torch.manual_seed(0)
STREAMS, WINDOW, DELAY, SYMBOLS, WIDTH = 16, 8, 2, 4, 32


def windows(length):
    """A list of batches, in which row i of each goes on from row i of the one before."""
    symbols = torch.randint(SYMBOLS, (STREAMS, DELAY + length))
    inputs, targets = symbols[:, DELAY:], symbols[:, :-DELAY]
    return list(zip(inputs.split(WINDOW, dim=1), targets.split(WINDOW, dim=1), strict=True))


class Echo(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(SYMBOLS, 8), nn.Linear(WIDTH, SYMBOLS)
        self.gru = nn.GRU(8, WIDTH, batch_first=True)
        self.register_buffer("hidden", torch.zeros(STREAMS, WIDTH))
        self.register_buffer("val_hidden", torch.zeros(STREAMS, WIDTH))

    def forward(self, symbols):
        at = abreast.position()
        hidden = self.hidden if at.training else self.val_hidden
        start = hidden[at.rows] if at.batch else torch.zeros_like(hidden[at.rows])
        outputs, last = self.gru(self.embed(symbols), start[None])
        hidden[at.rows] = last[0].detach()
        return self.head(outputs)


def step(model, batch):
    symbols, targets = batch
    logits = model(symbols).transpose(1, 2)
    return abreast.Output(F.cross_entropy(logits, targets), weight=targets.numel(), preds=logits, target=targets)


model = Echo()
optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
metrics = {"accuracy": abreast.metrics.Accuracy()}
trainer = abreast.Trainer(model, optimizer, step, devices=["cpu", "cpu"], metrics=metrics)
accuracy = trainer.fit(windows(323), windows(163), epochs=2)[-1]["val_accuracy"]

forgetful = 1 - DELAY / WINDOW * (1 - 1 / SYMBOLS)
print(f"Held-out accuracy: {accuracy:.1%} (a model that forgets between batches reaches {forgetful:.1%} at best)")
assert accuracy > 0.95
