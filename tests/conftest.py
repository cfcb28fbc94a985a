import functools
import os
import shutil
import signal

import pytest

from mbuild_runtime import _core
from support.cli import compile_engine
from support.exports import remember_exports
from support.layouts import save_hugging_face
from support.miniature import Miniature

# Triton reads this when it is first imported. The builder's workers compile whatever it says.
os.environ["TRITON_INTERPRET"] = "1"
remember_exports()
# A shell's background job ignores Ctrl-C, and so would every command that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
_LONG_FILES = ("test_gpu_targets", "test_gpu_check", "test_executors", "test_router", "test_ranks")
_KERNELS = ["avx512_bf16", "avx512", "avx2", "portable"]


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run tests/gpu on this machine's GPU")
    parser.addoption("--soak", type=int, default=200, help="how many requests the soak sends")


def pytest_collection_modifyitems(items):
    """Long files go first, so that both workers end together."""
    items.sort(key=lambda item: item.path.stem not in _LONG_FILES)


@pytest.fixture(params=_KERNELS)
def kernels(request):
    """Each version in turn. A processor without AVX-512 BF16 runs that one's source, emulated."""
    for name in (request.param, f"{request.param}_emulated"):
        if name in _core.available_kernels():
            return name
    pytest.skip(f"this processor cannot run {request.param}")


@pytest.fixture(scope="session")
def windowed():
    """Ministral-8B in miniature: one full layer, then three with a window."""
    return Miniature("ministral-8b")


@pytest.fixture(scope="session")
def windowed_checkpoint(windowed, tmp_path_factory):
    return save_hugging_face(windowed, tmp_path_factory.mktemp("windowed"))


@pytest.fixture(scope="session")
def windowed_engine(windowed_checkpoint, tmp_path_factory):
    return compile_engine(windowed_checkpoint, tmp_path_factory.mktemp("windowed-engine"))


@pytest.fixture
def checkpoint_copy(windowed_checkpoint, tmp_path):
    return shutil.copytree(windowed_checkpoint, tmp_path / "checkpoint")


@pytest.fixture
def engine_copy(windowed_engine, tmp_path):
    return shutil.copytree(windowed_engine, tmp_path / "engine")


@pytest.fixture(scope="session")
def tekken_engine(tmp_path_factory):
    """Given a tokenizer version, a miniature that has it."""
    # Imported here, so that tests/gpu runs without mistral-common.
    from support.tekken import TEKKEN_VOCABULARY, write_tekken

    @functools.cache
    def compiled(version):
        folder = tmp_path_factory.mktemp(version)
        miniature = Miniature(
            "ministral-8b", vocab_size=TEKKEN_VOCABULARY, max_position_embeddings=32768
        )
        write_tekken(save_hugging_face(miniature, folder / "checkpoint"), version)
        return compile_engine(folder / "checkpoint", folder / "mini")

    return compiled


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Given a family, its miniature with a tokenizer. Engines are compiled as they are used."""
    from support.images import VisionModel

    return functools.cache(lambda family: VisionModel(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def smollm(tmp_path_factory):
    """SmolLM2-135M-Instruct, with its real weights."""
    return compile_engine("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path_factory.mktemp("smollm"))
