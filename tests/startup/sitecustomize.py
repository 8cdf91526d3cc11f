"""Faster imports of large packages. conftest.py puts this folder on the path of every Python that the tests start."""

import contextlib
import gc
import importlib.machinery
import sys

LARGE = {"torch", "torch._dynamo", "sklearn", "transformers.modeling_utils"}


@contextlib.contextmanager
def collector_paused(freeze):
    """The garbage collector's passes take a fifth of an import. With `freeze`, later ones skip all that exists then."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if freeze:
            gc.freeze()
        if was_on:
            gc.enable()


class PausingFinder:
    def find_spec(self, name, path=None, target=None):
        if name not in LARGE or (spec := importlib.machinery.PathFinder.find_spec(name, path)) is None:
            return None

        def exec_module(module):
            del spec.loader.exec_module
            # The others may load when a script has objects of its own, which must stay collectable.
            with collector_paused(freeze=name == "torch"):
                spec.loader.exec_module(module)

        spec.loader.exec_module = exec_module
        return spec


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, PausingFinder())
