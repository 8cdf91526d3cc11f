"""Running one function on every rank of each transport."""

import warnings

import abreast
from abreast.errors import CollectiveError
from abreast.strategies import DDP

STRATEGIES = {"shm": DDP(transport="shm"), "gloo": DDP(transport="torch"), "threads": "dp"}


def launch(function, *args, size=2, transport="shm", timeout=100):
    """Calls `function(world, *args)` on each rank."""
    return abreast.launch(
        lambda: function(abreast.world(), *args), devices=size, strategy=STRATEGIES[transport], timeout=timeout
    )


def error_of(function, *args, kind=CollectiveError, **options):
    try:
        function(*args, **options)
    except kind as error:
        return str(error)
    raise AssertionError(f"{function} raised no {kind.__name__}")


def warnings_of(function, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*args)
    return [str(warning.message) for warning in caught]
