"""Options, test tiers, and the miniature models and engines that many test files share."""

import functools
import gc
import itertools
import os
import shutil
import signal

import pytest

from mbuild_runtime.speculation import timing
from support.cli import compile_engine
from support.exports import remember_exports
from support.instruction_sets import WHOLE_SETS, native_or_emulated, summary
from support.layouts import save_hugging_face
from support.miniature import Miniature
from support.real_models import SMOLLM_135M, at_its_commit
from support.tiers import is_quick, longest_first

# Triton reads this when it is first imported. The builder's workers compile whatever it says.
os.environ["TRITON_INTERPRET"] = "1"
# A shell's background job ignores Ctrl-C, and so would every command that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
# torch and transformers make millions of objects that live for ever. Collecting less often saves
# scanning them again and again.
gc.set_threshold(50_000, 20, 100)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run tests/gpu on this machine's GPU")
    parser.addoption("--soak", type=int, default=200, help="how many requests the soak sends")
    parser.addoption("--fuzz", type=int, default=150, help="how many schemas the fuzz tests make")


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: run by `make test-quick` (see support/tiers.py)")


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(items):
    items.sort(key=longest_first)
    for item in filter(is_quick, items):
        item.add_marker(pytest.mark.quick)


def pytest_terminal_summary(terminalreporter):
    for line in summary(terminalreporter.stats.get("passed", [])):
        terminalreporter.write_line(line)


@pytest.fixture(scope="session", autouse=True)
def shared_exports(tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:  # each worker's folder is inside the run's
        folder = folder.parent
    (folder / "exports").mkdir(exist_ok=True)
    remember_exports(folder / "exports")


@pytest.fixture(scope="session", autouse=True)
def untimed_speculation():
    """Makes every step that speculation times take a second, whatever else the machine is doing."""
    timing.perf_counter = itertools.count().__next__


@pytest.fixture(params=WHOLE_SETS)
def kernels(request):
    return native_or_emulated(request)


@pytest.fixture(scope="session")
def windowed():
    """A miniature of Ministral-8B, with one full-attention layer and three windowed ones."""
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
    """Returns a function from a Tekken version to a miniature engine with that tokenizer."""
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
    """Returns a function from a family to its VisionModel, whose engines compile on first use."""
    from support.images import VisionModel

    return functools.cache(lambda family: VisionModel(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def smollm(tmp_path_factory):
    """The engine of SmolLM2-135M-Instruct, with its real weights."""
    return compile_engine(
        SMOLLM_135M, tmp_path_factory.mktemp("smollm"), *at_its_commit(SMOLLM_135M)
    )
