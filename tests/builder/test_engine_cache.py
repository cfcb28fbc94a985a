"""`mbuild run` and `mbuild serve` compile a checkpoint or a hub model once, into a cache."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from mbuild.cache.engine_cache import cached_engine
from mbuild.cache.host_target import host_target
from mbuild.config.build import BuildConfig
from mbuild_runtime import MbuildError
from mbuild_runtime.executors.gpu.cuda import Gpu
from mbuild_runtime.format.manifest import Manifest
from support.cli import mbuild, refusal
from support.layouts import edit_tensors, save_hugging_face
from support.miniature import Miniature
from support.servers import get, serving

PROMPT = ["5 6", "--max-tokens", "8", "--device", "cpu"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    miniature = Miniature("llama", num_hidden_layers=1)
    return save_hugging_face(miniature, tmp_path_factory.mktemp("original"))


@pytest.fixture
def checkpoint(original, tmp_path):
    return shutil.copytree(original, tmp_path / "tiny")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    import huggingface_hub.constants  # noqa: F401  It must read XDG_CACHE_HOME before that changes.

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache/mbuild/engines"


def the_engine(cache):
    [manifest] = cache.glob("*/*/manifest.json")
    return manifest.parent


def negate_the_last_norm(checkpoint):
    edit_tensors(checkpoint, lambda tensors: tensors["model.norm.weight"].neg_())


def test_a_checkpoint_is_compiled_once_and_then_served_without_torch(checkpoint, cache):
    first = mbuild("run", "tiny", *PROMPT)
    engine = the_engine(cache)
    assert f"compiling {checkpoint} into {engine}" in first.stderr
    assert first.stdout == mbuild("run", engine, *PROMPT).stdout

    (checkpoint / "training.log").write_text("step 1")
    again = mbuild("run", f"{checkpoint}/", *PROMPT, "--tp", 1, "--kv-dtype", "bf16")
    assert again.stderr.startswith(f"using the cached engine {engine}\n")
    with serving(checkpoint, "--device", "cpu") as server:
        assert json.loads(get(f"{server.url}/v1/models"))["data"][0]["id"] == "tiny"
        assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()


def test_new_weights_of_the_same_size_and_date_replace_the_engine(checkpoint, cache):
    before = mbuild("run", checkpoint, *PROMPT).stdout
    stat = (weights := checkpoint / "model.safetensors").stat()
    data = bytearray(weights.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    first, last = json.loads(data[8:start])["model.norm.weight"]["data_offsets"]
    for sign in range(start + first + 1, start + last, 2):
        data[sign] ^= 0x80
    weights.write_bytes(data)
    os.utime(weights, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    after = mbuild("run", checkpoint, *PROMPT)
    assert f"into {the_engine(cache)}, since the checkpoint changed" in after.stderr
    assert after.stdout != before


def test_build_flags_get_an_engine_of_their_own(checkpoint, cache):
    mbuild("run", checkpoint, *PROMPT)
    mbuild("run", checkpoint, *PROMPT, "--quantize", "fp8")
    manifests = [Manifest.read(path.parent) for path in cache.glob("*/*/manifest.json")]
    assert {manifest.source.quantize for manifest in manifests} == {None, "fp8"}


def test_only_what_is_stale_or_damaged_is_built_again(checkpoint, cache, monkeypatch):
    expected = mbuild("run", checkpoint, *PROMPT).stdout
    engine = the_engine(cache)

    def start():
        result = mbuild("run", checkpoint, *PROMPT)
        assert result.stdout == expected
        return result.stderr

    manifest = Manifest.read(engine)
    replace(manifest, targets={"cpu": manifest.targets["cpu"] | {"version": 0}}).write(engine)
    assert "building the cpu target of the cached engine" in (said := start())
    assert "tracing" not in said
    for name in ("weights.safetensors", "manifest.json"):
        (engine / name).unlink()
        assert "since its cached engine is damaged" in start()
    monkeypatch.setattr("mbuild.cache.inputs._COMPILER_FOLDERS", ("graph",))  # another source
    assert "since mbuild changed" in start()
    assert start().startswith("using the cached engine")


def test_a_hub_model_follows_its_revision_and_starts_offline(checkpoint, tmp_path, monkeypatch):
    old, new = (shutil.copytree(checkpoint, tmp_path / (digit * 40)) for digit in "12")
    negate_the_last_norm(new)
    hub = {None: old, old.name: old}

    def snapshot(model, revision, **_):
        if not hub:
            raise ConnectionError("the network is down")
        return hub[revision]

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    monkeypatch.setattr(
        "huggingface_hub.model_info", lambda *a, **k: SimpleNamespace(sha=snapshot(*a, **k).name)
    )
    first = mbuild("run", "owner/model", *PROMPT)
    assert mbuild("run", "owner/model", *PROMPT).stderr.startswith("using the cached engine")
    hub |= {None: new, new.name: new}
    second = mbuild("run", "owner/model", *PROMPT)
    assert "since the checkpoint changed" in second.stderr
    assert mbuild("run", "owner/model", *PROMPT, "--revision", old.name).stdout == first.stdout

    hub.clear()
    offline = mbuild("run", "owner/model", *PROMPT)
    assert offline.stdout == second.stdout != first.stdout
    assert "cannot check owner/model for a new revision: the network is down" in offline.stderr
    pinned = mbuild("run", "owner/model", *PROMPT, "--revision", old.name)
    assert pinned.stderr.startswith("using the cached engine")
    assert "the hub did not supply it: the network is down" in refusal("run", "owner/other", "5")


def test_two_starts_at_once_compile_once(checkpoint, capsys):
    with ThreadPoolExecutor(2) as pool:
        builds = [BuildConfig(model=str(checkpoint))] * 2
        first, second = pool.map(cached_engine, builds, ["cpu"] * 2)
    said = capsys.readouterr().err
    assert first == second
    assert (said.count("tracing"), said.count("using the cached engine")) == (1, 1)

    with (first.parent / ".lock").open() as lock:  # a start that has nothing to build never waits
        fcntl.flock(lock, fcntl.LOCK_EX)
        script = "import sys; from mbuild.cli import main; main(sys.argv[1:])"
        command = [sys.executable, "-c", script, "run", checkpoint, *PROMPT]
        subprocess.run(command, check=True, capture_output=True, timeout=120)


@pytest.mark.parametrize("command", ["run", "serve"])
def test_a_mistake_is_named_and_leaves_nothing_in_the_cache(command, checkpoint, cache, tmp_path):
    (tmp_path / "engines").mkdir()
    (tmp_path / "manifest").mkdir()
    (tmp_path / "manifest/manifest.json").write_text('{"format": "mbuild-engine"}')
    for arguments, message in [
        (["tniy"], "there is no folder tniy"),
        (["engines/tniy"], "there is no folder engines/tniy"),
        (["engines"], "engines is not an engine"),
        (["tiny/config.json"], "is a file"),
        (["tiny", "--draft", "./gone"], "there is no folder ./gone"),
        (["tiny", "--chat-template", "gone"], "the chat template gone is not a file"),
        (["tiny", "--revision", "main"], "only a model on the hub has a revision"),
        (["manifest", "--quantize", "fp8"], "--quantize can be used only with a hub name or"),
        (["r.yaml", "--tp", "2"], "r.yaml"),
    ]:
        assert message in refusal(command, *arguments)
    assert not list(cache.glob("*/[!.]*"))


def test_the_target_is_the_hosts_gpu_unless_the_cpu_is_asked_for(monkeypatch):
    gpus = [Gpu(0, "H200", 90, 132, 141 * 2**30, (13, 0)), Gpu(1, "T4", 75, 40, 2**34, (13, 0))]
    monkeypatch.setattr("mbuild_runtime.executors.gpu.cuda.find_gpu", gpus.__getitem__)
    assert {host_target(None, None), host_target("cuda", "direct")} == {"h200"}
    assert {host_target("cpu", None), host_target(None, "portable")} == {"cpu"}
    with pytest.raises(MbuildError, match=r"'cuda:1' needs a GPU .* no target for T4 \(sm75\)"):
        host_target("cuda:1", None)
    gpus.reverse()
    assert host_target(None, None) == "cpu"
