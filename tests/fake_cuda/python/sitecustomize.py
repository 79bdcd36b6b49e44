"""Python runs this at start-up under scripts/fake-cuda. It acts only on the imports that matter."""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder

ADAPTERS = {
    "torch": "fake_gpu.pytorch",
    "triton.language.extra.libdevice": "fake_gpu.libdevice",
    "bitsandbytes": "fake_gpu.bitsandbytes",
}


class StandInFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "tierflow._core":
            twin = PathFinder.find_spec(name, [os.environ["FAKE_CUDA_BUILD"]])
            if twin is None:
                raise ImportError("the stand-in GPU was built for another version of Python")
            return twin
        if name in ADAPTERS and (spec := PathFinder.find_spec(name, path)) is not None:
            execute = spec.loader.exec_module

            def execute_and_adapt(module):
                execute(module)
                import_module(ADAPTERS[name]).adapt()

            spec.loader.exec_module = execute_and_adapt
            return spec
        return None


sys.meta_path.insert(0, StandInFinder)
