"""Installs the simulated devices around `import torch`, in every Python that has this folder on its path."""

import ctypes
import importlib
import os
import sys

from tests.simulator import COUNT, KIND
from tests.startup.sitecustomize import PausingFinder


class TorchFinder:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = PausingFinder().find_spec(name)
        import_torch = spec.loader.exec_module

        def exec_module(module):
            sys.meta_path.remove(self)
            # The shim comes first, because torch caches its device hooks on import.
            ctypes.CDLL(os.environ["SIMULATOR_SHIM"]).install(KIND == "mps", COUNT)
            import_torch(module)
            importlib.import_module("tests.simulator.runtime").install()

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, PausingFinder())
if KIND:
    sys.meta_path.insert(0, TorchFinder())
