"""With --gpu these tests run on the real GPU, and skip what is for another architecture."""

import pytest

from mbuild_plugins.gpu.skus import SKUS
from mbuild_runtime import MbuildError
from mbuild_runtime.executors.choose import skus_for
from mbuild_runtime.executors.gpu import cuda
from support.cli import compile_engine
from support.gpu_models import MODELS
from support.gpu_rig import Rig, skip_compiling
from support.layouts import save_hugging_face
from support.miniature import Miniature


@pytest.fixture(scope="module", autouse=True)
def no_cubins_for_the_simulated_driver(request):
    """The simulated driver never reads cubins, which take twenty seconds a target to compile."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.config.getoption("--gpu"):
            patch.setattr("mbuild.targets.gpu.compile_cubins", skip_compiling)
        yield


@pytest.fixture(scope="session")
def real_gpu():
    try:
        return cuda.find_gpu(0)
    except MbuildError:
        return None


@pytest.fixture
def use_gpu(request, monkeypatch, real_gpu):
    """Gives this test a GPU of a SKU. Returns the simulated driver, or None if the GPU is real."""

    def use(target, name=None, sm=None):
        sm = sm or SKUS[target].architecture.sm
        if request.config.getoption("--gpu"):
            assert real_gpu, "--gpu needs a GPU"
            if real_gpu.sm != sm or name:
                pytest.skip(f"this is for sm{sm}")
            return None
        from support.simulated_driver import SimulatedDriver

        return SimulatedDriver(name or f"NVIDIA {target.upper()}", sm).install(monkeypatch.setattr)

    return use


@pytest.fixture
def rig_for(request, use_gpu):
    def make(target):
        rig = Rig(target, use_gpu(target))
        request.addfinalizer(rig.device.close)
        return rig

    return make


@pytest.fixture(scope="session")
def own_sku(request, real_gpu):
    """The SKU of tests that hold on any GPU with FP8: the real one, or else a simulated H100."""
    if not request.config.getoption("--gpu"):
        return "h100"
    return skus_for(real_gpu)[0]


@pytest.fixture
def rig(rig_for, own_sku):
    return rig_for(own_sku)


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """Compiles a model for a target once. Returns the miniature, its checkpoint and the engine."""
    cache = {}

    def build(model, target):
        if (model, target) not in cache:
            family, flags, *_ = MODELS[model]
            miniature, work = Miniature(family, num_hidden_layers=2), tmp_path_factory.mktemp("gpu")
            checkpoint = save_hugging_face(miniature, work / "checkpoint")
            engine = compile_engine(checkpoint, work / "engine", "--target", target, *flags)
            cache[model, target] = miniature, checkpoint, engine
        return cache[model, target]

    return build
