"""Loading a back end by name, so that the core does not import any."""

from importlib import import_module
from typing import Any

_EXECUTIONS = {"cuda-graph": "cuda_graph"}
_GENERATORS = {"xla": "xla.rng"}


def backend(name: str) -> Any:
    """The module `name` of abreast.backends, such as "horovod" or "xla.strategy"."""
    return import_module(f"abreast.backends.{name}")


def execution_backend(execution: str) -> Any:
    """The back end that has a `check` and an `Update` for this value of `execution`, or None."""
    return backend(_EXECUTIONS[execution]) if execution in _EXECUTIONS else None


def generator_backend(device_type: str) -> Any:
    """The back end for the random generator of a kind of device that torch does not know, or None."""
    return backend(_GENERATORS[device_type]) if device_type in _GENERATORS else None
