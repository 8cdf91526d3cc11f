"""Ways to tell abreast what it cannot see in your data. DataLoaders and most iterables need none."""

from abreast.data.tokens import Tokens
from abreast.data.wrappers import Batches, QuickResume, Sharded

__all__ = ["Batches", "QuickResume", "Sharded", "Tokens"]
