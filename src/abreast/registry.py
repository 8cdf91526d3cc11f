"""Loading a back end by name, so that the core does not import any."""

from importlib import import_module
from typing import Any


def backend(name: str) -> Any:
    """The module `name` of abreast.backends, such as "horovod" or "xla.strategy"."""
    return import_module(f"abreast.backends.{name}")
