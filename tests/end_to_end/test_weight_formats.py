"""Engines in each weight format: `verify`, batch invariance, ranks, `inspect` and the version."""

import copy
import functools
import json
import re
import shutil
from dataclasses import replace

import peft
import pytest
import torch

from mbuild.graph import trace
from mbuild.graph.shard import degrees
from mbuild_plugins.weight_formats import WEIGHT_FORMATS
from mbuild_runtime import Engine
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.format.manifest import Manifest
from support.cli import compile_engine, mbuild, refusal
from support.images import asking, picture
from support.layouts import edit_tensors, save_hugging_face
from support.miniature import Miniature
from support.parity import GREEDY, random_prompts
from support.quantizers import (
    WHOLE_GROUPS,
    named_scheme,
    save_compressed,
    save_in_format,
    weights_only_reference,
)
from support.real_models import SMOLLM_135M, at_its_commit
from support.stored_weights import FIXTURES

MIXED = {
    "int4-asym": r"re:.*0\.self_attn\.[qk]_proj",
    "fp8": r"re:.*0\.self_attn\.v_proj",
    "nvfp4": r"re:.*(gate_proj|1\.self_attn\.q_proj)",
    "fp8-block": r"re:.*(o_proj|1\.self_attn\.v_proj)",
    "int8": r"re:.*(down_proj|lm_head)",
}
"""Each format's modules. The up projections and layer 1's keys stay in BF16."""
CHEAP = ["--tokens", 48, "--against", "transformers"]


def slow(names):
    return [pytest.param(name, marks=pytest.mark.clients) for name in names]


@pytest.fixture(scope="module")
def dense():
    return Miniature("mistral-7b-v0.3", num_hidden_layers=2, **WHOLE_GROUPS)


@pytest.fixture(scope="module")
def checkpoint(dense, tmp_path_factory):
    @functools.cache
    def saved(name):
        folder = tmp_path_factory.mktemp(name)
        if name == "bf16":
            return save_hugging_face(dense, folder)
        if name == "tied":
            sizes = dense.sizes | {"tie_word_embeddings": True}
            return save_hugging_face(Miniature(dense.family, **sizes), folder)
        if name == "mixed":
            schemes = (named_scheme(*each) for each in MIXED.items())
            return save_compressed(dense.model, folder, *schemes, ignore=[])
        return save_in_format(dense.model, folder, name)

    return saved


@pytest.fixture(scope="module")
def engine(checkpoint, tmp_path_factory):
    @functools.cache
    def compiled(name, *flags):
        return compile_engine(checkpoint(name), tmp_path_factory.mktemp("engine"), *flags)

    return compiled


def assert_batch_invariant(folder):
    prompts, params = random_prompts(1, 9, 70, 33), replace(GREEDY, max_tokens=5)
    with Engine(folder, max_batch_tokens=40, prefix_cache=False) as opened:
        together = opened.generate(prompts, params)
        alone = [opened.generate([prompt], params)[0] for prompt in prompts]
    assert [each.logprobs for each in together] == [each.logprobs for each in alone]


@pytest.mark.parametrize("name", ["int4-asym", "int8-a8", "nvfp4", "fp8-block", "mixed"])
def test_each_format_passes_both_references_and_is_batch_invariant(engine, name):
    assert "of transformers on average" in mbuild("verify", engine(name), *CHEAP).stdout
    assert_batch_invariant(engine(name))


@pytest.mark.parametrize("name", ["awq", "modelopt-mixed"])
def test_what_transformers_cannot_read_is_dequantized_for_it(name, tmp_path):
    said = mbuild("verify", compile_engine(FIXTURES / name, tmp_path), *CHEAP).stdout
    assert "of transformers with mbuild's dequantized weights" in said


@pytest.mark.parametrize(("name", "method", "ranks"), [("tied", "int4", 2), ("bf16", "int8", 1)])
def test_our_own_formats_pass_both_references(engine, name, method, ranks):
    folder = engine(name, "--quantize", method, "--tp", ranks)
    assert EngineFolder(folder).spec.tied_head == (name == "tied")
    said = mbuild("verify", folder, *CHEAP).stdout
    assert "of transformers with mbuild's dequantized weights" in said


@pytest.mark.clients
def test_a_trained_model_passes_in_int4(tmp_path):
    """Its 30 layers and outlying channels lose far more to int8 activations than a miniature's."""
    compile_engine(SMOLLM_135M, tmp_path, "--quantize", "int4", *at_its_commit(SMOLLM_135M))
    mbuild("verify", tmp_path, "--against", "transformers")


def test_an_adapter_is_merged_before_the_rounding(dense, engine, tmp_path):
    config = peft.LoraConfig(
        r=4, lora_alpha=32, target_modules="all-linear", init_lora_weights=False
    )
    torch.manual_seed(0)
    peft.get_peft_model(copy.deepcopy(dense.model), config).save_pretrained(tmp_path)
    tuned = engine("bf16", "--quantize", "int4", "--lora", tmp_path)
    assert "of transformers with" in mbuild("verify", tuned, *CHEAP).stdout


def test_quantized_rows_in_the_wrong_order_fail_against_transformers(
    checkpoint, monkeypatch, tmp_path
):
    # ONNX Runtime reads the checkpoint as the engine did, so it shares this mistake.
    monkeypatch.setattr("mbuild.checkpoints.stream._deinterleave", lambda rows, _: rows.flip(0))
    wrong = compile_engine(checkpoint("bf16"), tmp_path, "--quantize", "int4")
    assert "differs from transformers' own by 1" in refusal("verify", wrong, *CHEAP)


def test_images_meet_an_int8_embedding(vision_model, tmp_path):
    folder = compile_engine(vision_model("small-3.1").checkpoint, tmp_path, "--quantize", "int8")
    assert "1 x Int8EmbeddingWithImages" in mbuild("inspect", folder).stdout
    assert "encoder: all agree" in mbuild("verify", folder, *CHEAP).stdout
    chats = [asking("What is this?", picture(70, 30)), asking(picture(28, 56, seed=1))]
    with Engine(folder, prefix_cache=False) as opened:
        alone = [opened.chat(chat, GREEDY).logprobs for chat in chats]
        assert [each.logprobs for each in opened.chat(chats, GREEDY)] == alone


@pytest.mark.parametrize("name", ["mixed", *slow(["int4-channel", "int8-asym"])])
def test_two_ranks_pass_verify(engine, name):
    assert "layers: all agree" in mbuild("verify", engine(name, "--tp", 2), *CHEAP).stdout


@pytest.mark.clients
def test_two_ranks_are_batch_invariant(engine):
    assert_batch_invariant(engine("mixed", "--tp", 2))


def test_a_rank_takes_whole_groups(checkpoint, engine):
    message = refusal("inspect", checkpoint("int4-g128"), "--tp", 2)
    assert "64 of the 128 inputs of layers.0.out" in message
    assert message.endswith("These values work: 1")
    spec = EngineFolder(engine("int4-asym")).spec
    assert degrees(spec) == [1, 2, 4]
    wider = spec.with_formats(lambda m: "int4_g128_f16" if m == "layers.1.down" else "bf16")
    assert degrees(wider) == [1, 2]


@pytest.mark.parametrize(
    ("name", "tensor", "spoil"),
    [
        ("int4-asym", "weight_zero_point", lambda words: words ^ 0x11111111),
        ("int4-asym", "weight_scale", lambda scales: scales.roll(1, 1)),
        ("nvfp4", "weight_global_scale", lambda scale: scale * 1.1),
    ],
)
def test_a_wrong_zero_point_or_scale_is_named(checkpoint, engine, name, tensor, spoil, tmp_path):
    key, wrong = f"model.layers.1.mlp.down_proj.{tensor}", tmp_path / "wrong"
    shutil.copytree(checkpoint(name), wrong)
    edit_tensors(wrong, lambda tensors: tensors.update({key: spoil(tensors[key])}))
    message = refusal("verify", engine(name), "--checkpoint", wrong, "--tokens", 48)
    assert "layer 1 is the first to differ" in message


def test_a_dequantized_copy_may_be_the_reference_and_the_original_may_not(
    dense, checkpoint, engine, tmp_path
):
    plain = dense.build(dense.config)
    plain.load_state_dict(
        weights_only_reference(checkpoint("int4-asym")).state_dict(), strict=False
    )
    plain.save_pretrained(tmp_path)
    shutil.copy(checkpoint("bf16") / "config.json", tmp_path)
    mbuild("verify", engine("int4-asym"), "--checkpoint", tmp_path, *CHEAP)
    message = refusal("verify", engine("int4-asym"), "--checkpoint", checkpoint("bf16"), *CHEAP)
    assert "layer 0 is the first to differ" in message


def test_the_reference_rounds_activations_as_the_cpu_does(engine, monkeypatch):
    def worst():
        said = mbuild("verify", engine("int8-a8"), "--tokens", 1, "--executor", "portable").stdout
        return float(re.search(r"at ([\d.]+)%", said)[1])

    rounded = worst()
    monkeypatch.setattr("mbuild.verify.engine_run._int8_blocks", lambda _: {})
    assert rounded < worst()


def test_layers_in_many_formats_share_one_export(engine, monkeypatch):
    spec, exported, export = EngineFolder(engine("mixed")).spec, [], trace.export_module
    formats = iter(name for name in WEIGHT_FORMATS if name.startswith("int"))
    spec = replace(spec, layers=spec.layers * 8)
    spec = spec.with_formats(lambda m: next(formats) if "layers" in m else spec.format_of(m))

    def counting(module, *arguments):
        exported.append(type(module).__name__)
        return export(module, *arguments)

    monkeypatch.setattr(trace, "export_module", counting)
    assert len({id(part.model) for part in trace.trace_parts(spec)}) == 18
    assert exported == ["Stem", "Layer", "Head"]


def test_inspect_counts_each_format(dense, checkpoint, engine):
    shown = mbuild("inspect", engine("mixed")).stdout
    assert f"{dense.model.num_parameters():,} parameters" in shown
    assert "3 x nvfp4: 47.5 KiB, at 4.75 bits a weight" in shown
    assert "4 x bf16" in shown
    assert "5 x Concat" in shown
    assert "tokens of context" in shown
    from_config = mbuild("inspect", checkpoint("mixed")).stdout
    assert re.findall("format .*", from_config) == re.findall("format .*", shown)


@pytest.mark.parametrize(
    ("module", "name", "version"),
    [
        ("layers.0.qkv", "bf16", 1),
        ("layers.0.qkv", "fp8", 1),
        ("layers.1.down", "fp8_static", 1),
        ("layers.0.qkv", "fp8+fp8+bf16", 2),
        ("layers.1.down", "nvfp4", 2),
        ("head", "fp8", 2),
        ("embedding", "int8_g32_u8", 2),
    ],
)
def test_a_folder_has_the_oldest_version_that_holds_it(engine, module, name, version, tmp_path):
    manifest = Manifest.read(engine("mixed"))
    spec = manifest.spec.with_formats(lambda each: name if each == module else "bf16")
    replace(manifest, spec=spec).write(tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text())["format_version"] == version
    assert Manifest.read(tmp_path).spec == spec
