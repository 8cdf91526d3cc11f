"""Ways to tell abreast what it cannot see in your data. DataLoaders and most iterables need neither."""

from abreast.data.wrappers import Batches, Sharded

__all__ = ["Batches", "Sharded"]
