"""A graph network learns which nodes lie within two edges of a marked node, on many small graphs of mixed sizes.

It needs torch_geometric.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GraphConv

import abreast

torch.manual_seed(0)


def random_graph():
    nodes = int(torch.randint(6, 40, ()))
    joined = (torch.rand(nodes, nodes) < 2.5 / nodes).triu(1)
    joined = joined | joined.T
    marked = (torch.rand(nodes, 1) < 0.1).float()
    near = (joined + torch.eye(nodes)).matrix_power(2) @ marked > 0
    return Data(x=marked, edge_index=joined.nonzero().T, y=near[:, 0].long())


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = GraphConv(1, 16), GraphConv(16, 16), nn.Linear(16, 2)

    def forward(self, graphs):
        hidden = self.first(graphs.x, graphs.edge_index).relu()
        return self.head(self.second(hidden, graphs.edge_index).relu())


def step(model, graphs):
    logits = model(graphs)
    return abreast.Output(F.cross_entropy(logits, graphs.y), preds=logits, target=graphs.y, weight=graphs.num_nodes)


train = DataLoader([random_graph() for _ in range(256)], batch_size=16, shuffle=True)
held_out = DataLoader([random_graph() for _ in range(64)], batch_size=32)
model = Network()
optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
metrics = {"accuracy": abreast.metrics.Accuracy()}
trainer = abreast.Trainer(model, optimizer, step, devices=["cpu", "cpu"], metrics=metrics)
accuracy = trainer.fit(train, held_out, epochs=3)[-1]["val_accuracy"]
print(f"Held-out nodes that are classified right: {accuracy:.1%}")
assert accuracy > 0.97
