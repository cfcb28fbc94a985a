"""With this folder on PYTHONPATH, every Python process that opens a GPU gets a simulated H100.

SIMULATED_HOST is the folder through which ranks exchange data.
"""

import importlib.machinery
import os
import sys

os.environ.setdefault("TRITON_INTERPRET", "1")


class _AfterImport:
    """Importing the simulator takes seconds, so that waits until the driver is first asked for."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name != "mbuild_runtime.executors.gpu.cuda":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            module._driver = _install

        spec.loader.exec_module = execute_and_patch
        return spec


def _install():
    from support.simulated_driver import SimulatedDriver

    return SimulatedDriver("NVIDIA H100", 90).install(setattr, os.environ["SIMULATED_HOST"])


sys.meta_path.insert(0, _AfterImport)
