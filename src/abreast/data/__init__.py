"""Ways to combine loaders, and to say what abreast cannot see in your data. Most data needs none."""

from abreast.data.tokens import Tokens
from abreast.data.wrappers import Batches, QuickResume, Sharded
from abreast.data.zipped import Zip

__all__ = ["Batches", "QuickResume", "Sharded", "Tokens", "Zip"]
