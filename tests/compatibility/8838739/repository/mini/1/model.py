from mbuild_runtime.triton.model import TritonPythonModel  # noqa: F401
