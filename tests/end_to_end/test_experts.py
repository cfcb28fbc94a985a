"""Mixtral, Small 4, Large 3 and Medium 3.5 agree with transformers, and wrong references do not."""

import copy
import functools
import json
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import peft
import pytest
import torch
from transformers.models.mistral4 import modeling_mistral4

from mbuild.verify import compare
from mbuild_runtime import Engine, SamplingParams
from mbuild_runtime.format.manifest import Manifest
from mbuild_runtime.format.program import Program
from support.cli import compile_engine, mbuild, refusal
from support.experts import EXPERT_FAMILIES, ExpertsMiniature, assert_mostly_agrees, save_experts
from support.layouts import edit_tensors, save_hugging_face, save_native, stored_weights_in
from support.miniature import YARN_LENGTH, Miniature, text_of
from support.parity import BF16_GAP, GREEDY, assert_agrees, mean_gap, random_prompts
from support.quantizers import with_weights

PROMPTS = random_prompts(1, 17, YARN_LENGTH + 8, 3 * YARN_LENGTH)
SAMPLED = SamplingParams(max_tokens=24, temperature=0.8, seed=1, logprobs=5, ignore_eos=True)
BLOCKS = with_weights("FP8_BLOCK", block_structure=[32, 32])
AS_PUBLISHED = {
    "mixtral": {},
    "small-4": {"weights": "fp8"},
    "large-3": {"weights": BLOCKS, "native": True},
}
TRANSFORMERS = ("--against", "transformers", "--tokens", 48)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Returns a function from a family to its miniature, as it is published, and its engine."""

    @functools.cache
    def build(family):
        folder, miniature = tmp_path_factory.mktemp(family), ExpertsMiniature(family)
        model = save_experts(miniature, folder / "checkpoint", **AS_PUBLISHED[family])
        engine = compile_engine(folder / "checkpoint", folder / "engine")
        return SimpleNamespace(
            miniature=miniature, model=model, checkpoint=folder / "checkpoint", engine=engine
        )

    return build


def generate(folder, params=GREEDY, **options):
    with Engine(folder, **options) as engine:
        return engine.generate(PROMPTS, params)


@pytest.mark.parametrize("family", EXPERT_FAMILIES)
def test_each_family_agrees_with_transformers(built, family):
    made = built(family)
    results, miniature = generate(made.engine), copy.copy(made.miniature)
    miniature.model = made.model  # so that the controls have the stored weights too
    assert_mostly_agrees(made.model, results, BF16_GAP / 2)
    assert json.loads((made.engine / "manifest.json").read_text())["format_version"] == 2

    chosen = text_of(miniature.config)["num_experts_per_tok"]
    controls = {"one expert fewer": miniature.altered(num_experts_per_tok=chosen - 1)}
    if family != "mixtral":
        controls |= {
            "no shared expert": miniature.without_shared_experts(),
            "the other softmax scale": miniature.altered(mscale_all_dim=1.0),
            "RoPE over halves": miniature.altered(rope_interleave=False),
        }
    found = {name: mean_gap(model, results) for name, model in controls.items()}
    assert min(found.values()) > 2 * BF16_GAP, found


def test_config_json_alone_gets_transformers_softmax_scale(tmp_path):
    miniature = ExpertsMiniature("small-4", rope_interleave=False)
    miniature.config["rope_parameters"] |= {"mscale_all_dim": 1.0, "attention_factor": None}
    save_experts(miniature, tmp_path / "checkpoint")
    said = mbuild("compile", tmp_path / "checkpoint", "-o", tmp_path / "engine").stderr
    assert "softmax scale 2.206 times as large" in said
    results = generate(tmp_path / "engine")
    assert_mostly_agrees(miniature.model, results, BF16_GAP)
    other = miniature.altered(mscale_all_dim=0.0, attention_factor=1.0)
    assert mean_gap(other, results) > 2 * BF16_GAP


@pytest.mark.parametrize("family", ["mixtral", "small-4"])
def test_two_ranks(built, family, tmp_path):
    made = built(family)
    engine = compile_engine(made.checkpoint, tmp_path / "engine", "--tp", 2)
    program = (engine / "targets/cpu/decoder.json").read_text()
    assert program.count('"AllReduce"') == 2 * len(Manifest.read(engine).spec.layers)
    assert "log-probabilities" in mbuild("verify", engine, "--tokens", 48).stdout


@pytest.mark.clients
def test_two_ranks_in_their_own_processes(built, tmp_path):
    made = built("large-3")
    engine = compile_engine(made.checkpoint, tmp_path / "engine", "--tp", 2)
    assert_mostly_agrees(made.model, generate(engine), BF16_GAP / 2)


@pytest.fixture(scope="module", params=["as published", "int4 with an FP8 cache"])
def latent_engine(request, built, tmp_path_factory):
    if request.param == "as published":
        return built("large-3").engine
    folder = tmp_path_factory.mktemp("int4")
    save_experts(built("large-3").miniature, folder / "checkpoint")
    flags = "--quantize", "int4", "--kv-dtype", "fp8"
    return compile_engine(folder / "checkpoint", folder / "engine", *flags)


def test_the_same_bits_whatever_else_is_going_on(latent_engine):
    with Engine(latent_engine, prefix_cache=False, threads=1) as engine:
        solo = [engine.generate(prompt, SAMPLED)[0] for prompt in PROMPTS]
    for budget, threads in [(1, 1), (7, 2), (512, 2)]:
        assert generate(latent_engine, SAMPLED, max_batch_tokens=budget, threads=threads) == solo

    with Engine(latent_engine) as engine:
        engine.generate(PROMPTS, SAMPLED)
        again = engine.generate(PROMPTS, SAMPLED)
    assert [result.cached_tokens for result in again] == [0, 16, 32, 80]
    assert [replace(result, cached_tokens=0) for result in again] == solo

    # A page has 16 tokens of two layers, and a token is a latent of 48 and a rotary key of 16.
    value_bytes = 1 if Manifest.read(latent_engine).spec.kv_dtype == "fp8" else 2
    with Engine(latent_engine, kv_cache_bytes=13 * 16 * 2 * 64 * value_bytes) as engine:
        assert [replace(r, cached_tokens=0) for r in engine.generate(PROMPTS, SAMPLED)] == solo
        assert engine.stats().preemptions > 0


def test_speculation_with_a_draft_that_has_experts_too(built, tmp_path):
    made, draft = built("large-3"), tmp_path / "draft"
    save_experts(made.miniature, draft)  # in BF16, so that it is not always right
    engine = compile_engine(made.checkpoint, tmp_path / "engine", "--draft", draft)
    params = replace(GREEDY, max_tokens=40)
    results = generate(engine, params, speculate="draft")
    drafted, accepted = (
        sum(getattr(r, f"{n}_tokens") for r in results) for n in ("drafted", "accepted")
    )
    assert 0 < accepted < drafted
    plain = generate(made.engine, params)
    assert [replace(r, drafted_tokens=0, accepted_tokens=0) for r in results] == plain


def test_speculation_with_ngrams(built):
    folder, params = built("large-3").engine, replace(GREEDY, max_tokens=40)
    with Engine(folder) as engine:
        [start] = engine.generate([PROMPTS[1] * 3], params)
    with Engine(folder, speculate="ngram") as engine:
        [result] = engine.generate([PROMPTS[1] * 3], params)
    assert result.drafted_tokens > result.accepted_tokens
    assert replace(result, drafted_tokens=0, accepted_tokens=0) == start


def test_the_last_experts_compute_only_the_sampled_tokens(built):
    program = Program.read(built("small-4").engine / "targets/cpu")
    experts = [each for each in program.instructions if each.op.endswith("Experts")]
    assert [program.buffers[each.buffers[0]].per_sample for each in experts] == [False, True]


def test_the_fp8_cache(built, tmp_path, monkeypatch):
    """The reference rounds its latents and rotary keys as the cache does."""
    made = built("small-4")
    results = generate(compile_engine(made.checkpoint, tmp_path / "engine", "--kv-dtype", "fp8"))
    model, rotate = copy.deepcopy(made.model), modeling_mistral4.apply_rotary_pos_emb_interleave

    def rounded(x):
        return x.to(torch.float8_e4m3fn).float()

    def with_rounded_keys(*inputs):
        queries, keys = rotate(*inputs)
        return queries, rounded(keys)

    unrounded_gap = mean_gap(model, results)
    monkeypatch.setattr(modeling_mistral4, "apply_rotary_pos_emb_interleave", with_rounded_keys)
    for layer in model.model.layers:
        layer.self_attn.kv_a_layernorm.register_forward_hook(lambda _, __, x: rounded(x))
    assert_mostly_agrees(model, results, BF16_GAP)
    assert mean_gap(model, results) < unrounded_gap / 2


@pytest.mark.parametrize("family", ["mixtral", "small-4"])
def test_verify_against_transformers(built, family):
    said = mbuild("verify", built(family).engine, *TRANSFORMERS).stdout
    assert said.count("routing: of 96 choices") == 2
    assert "from those of transformers" in said
    assert ("mbuild's dequantized weights" in said) == (family == "small-4")


@pytest.mark.clients
def test_verify_of_rounded_experts(latent_engine):
    both = Manifest.read(latent_engine).source.layout != "native"
    said = mbuild("verify", latent_engine, *(TRANSFORMERS if both else ())).stdout
    assert said.count("routing:") == said.count("log-probabilities:") == 1 + both


def test_verify_tells_a_near_tie_from_a_fault(built, tmp_path, monkeypatch):
    """Two experts have routers that differ in one last bit, so rounding chooses between them."""
    tied = shutil.copytree(built("mixtral").checkpoint, tmp_path / "tied")

    def tie(tensors):
        for name in (name for name in tensors if name.endswith("gate.weight")):
            tensors[name][1::2] = tensors[name][0::2]
            tensors[name][0] *= 4  # it often takes one place, and a pair contests the other
            tensors[name].view(torch.int16)[1::2, :40] ^= 1

    edit_tensors(tied, tie)
    engine = compile_engine(tied, tmp_path / "engine", "--prebuilt", built("mixtral").engine)
    said = mbuild("verify", engine, "--against", "transformers").stdout
    assert [int(count) > 0 for count in re.findall(r"(\d+) differ from", said)] == [True, True]
    with monkeypatch.context() as patch:
        patch.setattr(compare, "_NEAR_TIE_FACTOR", 0)
        assert re.search("no near-tie|first to differ", refusal("verify", engine))

    for name, finding in [("gate", "layer 1 up to its router"), ("experts.0.w2", "layer 1")]:
        wrong, key = (
            shutil.copytree(tied, tmp_path / name),
            f"model.layers.1.block_sparse_moe.{name}.weight",
        )
        edit_tensors(wrong, lambda tensors, key=key: tensors.update({key: tensors[key].roll(1, 0)}))
        said = refusal("verify", engine, "--checkpoint", wrong, "--tokens", 48)
        assert f"{finding} is the first to differ" in said


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_on_latent_attention(tmp_path):
    miniature = ExpertsMiniature("small-4")
    save_experts(miniature, tmp_path / "base")
    torch.manual_seed(0)
    targets = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
    settings = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    tuned = peft.get_peft_model(miniature.altered(), settings).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    flags = "--lora", tmp_path / "adapter"
    results = generate(compile_engine(tmp_path / "base", tmp_path / "engine", *flags))
    assert_mostly_agrees(tuned, results, BF16_GAP)
    assert mean_gap(miniature.model, results) > 2 * BF16_GAP

    settings = peft.LoraConfig(r=4, target_modules=[], target_parameters=["experts.down_proj"])
    peft.get_peft_model(miniature.altered(), settings).save_pretrained(tmp_path / "adapter")
    assert "target_parameters" in refusal(
        "compile", tmp_path / "base", "-o", tmp_path / "no", *flags
    )


@pytest.mark.clients
@pytest.mark.filterwarnings("ignore:.*mscale_all_dim")
@pytest.mark.parametrize("family", ["small-4", "large-3"])
def test_both_layouts_with_an_image(family, tmp_path):
    """The engine is built from params.json, and transformers reads a config.json that differs."""
    miniature, folder = ExpertsMiniature(family, images=True), tmp_path / "checkpoint"
    weights = AS_PUBLISHED[family]["weights"]
    save_experts(miniature, folder, weights=weights, native=True)
    text_of(miniature.config)["rope_parameters"] |= {"mscale_all_dim": 1, "attention_factor": None}
    save_experts(miniature, tmp_path / "hf", weights=weights)
    shutil.copytree(tmp_path / "hf", folder, dirs_exist_ok=True)
    said = mbuild("verify", compile_engine(folder, tmp_path / "engine"), *TRANSFORMERS).stdout
    assert "encoder: all agree" in said
    assert "given params.json's softmax scale" in said


@pytest.mark.clients
def test_medium_3_5(tmp_path):
    miniature = Miniature("medium-3.5", num_hidden_layers=2)
    folder = save_hugging_face(miniature, tmp_path / "checkpoint")
    engine = compile_engine(folder, tmp_path / "engine")
    assert "encoder: all agree" in mbuild("verify", engine, *TRANSFORMERS).stdout
    results = generate(engine)
    native = save_native(miniature, tmp_path / "native")
    assert generate(compile_engine(native, tmp_path / "other", "--prebuilt", engine)) == results
    stored_weights_in(miniature.model, folder)
    assert_agrees(miniature.model, results, BF16_GAP)
    assert mean_gap(miniature.altered(mscale_all_dim=1.0), results) > BF16_GAP


@pytest.mark.clients
@pytest.mark.parametrize(
    "weights",
    [
        with_weights("W4A16", group_size=16),
        with_weights("W4A16_ASYM", group_size=16),
        with_weights("W8A16", group_size=16),
        with_weights("NVFP4"),
        with_weights("FP8_DYNAMIC"),
    ],
    ids=["int4", "int4-asym", "int8", "nvfp4", "fp8"],
)
@pytest.mark.parametrize("family", ["mixtral", "small-4"])
def test_the_other_published_formats(family, weights, tmp_path):
    model = save_experts(ExpertsMiniature(family), tmp_path / "checkpoint", weights=weights)
    assert_mostly_agrees(
        model, generate(compile_engine(tmp_path / "checkpoint", tmp_path / "one")), BF16_GAP
    )
    engine = compile_engine(tmp_path / "checkpoint", tmp_path / "two", "--tp", 2)
    assert "those of transformers" in mbuild("verify", engine, *TRANSFORMERS).stdout


@pytest.mark.clients
@pytest.mark.parametrize("quantize", ["fp8", "int8", "int4"])
def test_the_other_roundings(built, quantize, tmp_path):
    flags = "--quantize", quantize, "--tp", 2
    engine = compile_engine(built("mixtral").checkpoint, tmp_path / "engine", *flags)
    spec = Manifest.read(engine).spec
    assert spec.layers[0].experts_down.startswith(quantize)
    assert "those of transformers" in mbuild("verify", engine, *TRANSFORMERS).stdout
