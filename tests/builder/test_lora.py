"""LoRA adapters that peft wrote are merged, and the engine agrees with peft's unmerged model."""

import copy
import json
import shutil
from fnmatch import fnmatch

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import mbuild as api
from mbuild.checkpoints.locate import locate
from mbuild.compiler.open_checkpoint import open_checkpoint
from mbuild.config.build import BuildConfig
from mbuild.lora.tokenizer import choose_tokenizer
from mbuild_runtime import Engine, MbuildError
from mbuild_runtime.format.manifest import Manifest, file_sha256
from support.cli import compile_engine, mbuild, refusal
from support.layouts import edit_json, edit_tensors, save_hugging_face, save_native, to_native
from support.miniature import VOCABULARY, Miniature
from support.parity import BF16_GAP, GREEDY, assert_agrees, mean_gap, random_prompts
from support.tekken import write_tekken

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


def fine_tune(miniature, folder, vocabulary=None, **options):
    """Saves an adapter whose trainable weights have moved at random, and returns peft's model."""
    torch.manual_seed(0)
    model = copy.deepcopy(miniature.model)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.04 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=bool(vocabulary))
    return model.eval()


def as_mistral_finetune(adapter, folder, params):
    """mistral-finetune needs a GPU, so this gives peft's tensors its names and row order."""
    folder.mkdir()
    tensors = {
        name.removeprefix("base_model.model.").replace(".lora_B", ""): tensor
        for name, tensor in load_file(adapter / WEIGHTS).items()
    }
    save_file(tensors, folder / "model.safetensors")  # B stands in for the weight, to be permuted
    to_native(folder, folder, params | {"lora": {"enable": True, "rank": 4, "scaling": 1.5}})
    native = {
        name if "lora_A" in name else name.replace(".weight", ".lora_B.weight"): tensor.clone()
        for name, tensor in load_file(folder / "consolidated.safetensors").items()
    }
    for path in folder.glob("*.safetensors"):
        path.unlink()
    save_file(native, folder / "lora.safetensors")
    return folder


def generate(engine):
    with Engine(engine) as opened:
        return opened.generate(random_prompts(9, 40), GREEDY)


def weights_of(base, adapter=None, **options):
    build = BuildConfig(model=str(base), lora=adapter and str(adapter), **options)
    slabs = {}
    for name, rows in open_checkpoint(build)[0].stream():
        slabs.setdefault(name, []).append(rows.float())
    return {name: torch.cat(rows) for name, rows in slabs.items()}


@pytest.fixture(scope="module")
def tuned(windowed, windowed_checkpoint, tmp_path_factory):
    """Returns the adapter's folder and peft's model."""
    model = fine_tune(windowed, folder := tmp_path_factory.mktemp("adapter"))
    edit_json(folder / CONFIG, base_model_name_or_path=str(windowed_checkpoint))
    return folder, model


@pytest.fixture
def adapter(tuned, tmp_path):
    return shutil.copytree(tuned[0], tmp_path / "adapter")


@pytest.fixture(scope="module")
def tuned_engine(tuned, windowed_checkpoint, windowed_engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    return api.compile(windowed_checkpoint, folder, lora=tuned[0], prebuilt=windowed_engine)


def test_the_bases_prebuilt_engine_then_agrees_with_peft(tuned, tuned_engine, windowed):
    results = generate(tuned_engine)
    assert_agrees(tuned[1], results, BF16_GAP)
    assert mean_gap(windowed.model, results) > 3 * BF16_GAP


def test_either_kind_merges_into_either_layout(windowed, windowed_checkpoint, adapter, tmp_path):
    expected = weights_of(windowed_checkpoint, adapter)
    native = save_native(windowed, tmp_path / "native")
    mistrals = as_mistral_finetune(adapter, tmp_path / "mistrals", windowed.params)
    for pair in [(native, adapter), (native, mistrals), (windowed_checkpoint, mistrals)]:
        torch.testing.assert_close(weights_of(*pair), expected)
    engine = compile_engine(windowed_checkpoint, tmp_path / "engine", "--lora", mistrals)
    assert "of transformers" in mbuild("verify", engine, "--against", "transformers").stdout
    assert "does not name its base" in refusal("compile", mistrals, "-o", tmp_path / "none")


ENDS = ["embed_tokens", "lm_head"]
VARIANTS = {
    "rslora": {"use_rslora": True},
    "patterns": {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 20}},
    "dora": {"use_dora": True, "target_modules": ["q_proj", "down_proj", *ENDS]},
    "some-layers": {"target_modules": ["k_proj"], "layers_to_transform": [1]},
    "saved": {"modules_to_save": ["input_layernorm", *ENDS]},
    "tokens": {"trainable_token_indices": [300, 21]},
    "resized": {"vocabulary": VOCABULARY + 3, "target_modules": ["v_proj", *ENDS]},
    "images": {"family": "small-3.1"},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_gives_the_weights_that_peft_merges(variant, tmp_path):
    options = dict(VARIANTS[variant])
    miniature = Miniature(options.pop("family", "mistral-7b-v0.3"), num_hidden_layers=2)
    base = save_native(miniature, tmp_path / "base")
    model = fine_tune(miniature, tmp_path / "adapter", **options)
    model.merge_and_unload().save_pretrained(merged := tmp_path / "merged")
    (merged / "config.json").write_text(json.dumps(miniature.config))
    if size := options.get("vocabulary"):
        edit_json(merged / "config.json", vocab_size=size)
    ours = weights_of(base, tmp_path / "adapter")
    torch.testing.assert_close(ours, weights_of(merged), rtol=2**-7, atol=1e-6)  # one BF16 step
    assert any(not torch.equal(ours[name], rows) for name, rows in weights_of(base).items())


@pytest.mark.parametrize(
    ("options", "tied"),
    [
        ({"target_modules": ["embed_tokens"]}, False),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"trainable_token_indices": [21, 300]}, True),
    ],
)
def test_a_tied_head_behaves_as_it_did_in_training(options, tied, tmp_path):
    miniature = Miniature("llama", num_hidden_layers=1)
    base = save_hugging_face(miniature, tmp_path / "base")
    model = fine_tune(miniature, tmp_path / "adapter", **options)
    ours = weights_of(base, tmp_path / "adapter")
    assert ("head.weight" not in ours) == tied
    with torch.inference_mode():
        embedding = model.get_input_embeddings()(torch.arange(VOCABULARY))
        head = model.get_output_embeddings()(torch.eye(embedding.shape[1])).T
    found = ours["embedding.weight"], ours.get("head.weight", ours["embedding.weight"])
    torch.testing.assert_close(found, (embedding, head), rtol=2**-7, atol=1e-6)


def test_the_adapter_is_merged_before_quantizing(tuned, windowed_checkpoint, tmp_path):
    copy.deepcopy(tuned[1]).merge_and_unload().save_pretrained(tmp_path)
    shutil.copy(windowed_checkpoint / "config.json", tmp_path)
    ours = weights_of(windowed_checkpoint, tuned[0], quantize="fp8")
    for name, rows in weights_of(tmp_path, quantize="fp8").items():
        assert torch.isclose(ours[name], rows).float().mean() > 0.999, name  # but for ties


def test_verify_checks_the_adapter_that_the_manifest_records(tuned, tuned_engine, adapter):
    lora = Manifest.read(tuned_engine).source.lora
    assert (lora.model, lora.sha256) == (str(tuned[0]), file_sha256(adapter / WEIGHTS))
    assert str(tuned[0]) in mbuild("inspect", tuned_engine).stdout
    assert "of transformers" in mbuild("verify", tuned_engine, "--against", "transformers").stdout
    edit_json(adapter / CONFIG, lora_alpha=1)
    assert "layer 0 is the first to differ" in refusal("verify", tuned_engine, "--lora", adapter)
    edit_tensors(adapter, lambda tensors: tensors[min(tensors)].neg_(), WEIGHTS)
    assert "not the file that was merged" in refusal("verify", tuned_engine, "--lora", adapter)


def test_an_adapter_finds_its_base_or_says_what_to_do(adapter, windowed_checkpoint):
    torch.testing.assert_close(weights_of(adapter), weights_of(windowed_checkpoint, adapter))
    for base in (None, "/trainer/models/base"):
        edit_json(adapter / CONFIG, base_model_name_or_path=base)
        with pytest.raises(MbuildError, match=f"mbuild compile BASE --lora {adapter}"):
            weights_of(adapter)


def test_the_cache_and_recipes_follow_the_adapter(
    adapter, windowed_checkpoint, tuned_engine, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)

    def run(*model):
        return mbuild("run", *model, "5 6", "--max-tokens", 8, "--temperature", 0)

    expected, flags = run(tuned_engine).stdout, [windowed_checkpoint, "--lora", "adapter"]
    recipe = {"model": str(windowed_checkpoint), "targets": ["cpu"]}
    (tmp_path / "r.yaml").write_text(json.dumps(recipe | {"lora": "adapter"}))
    assert run(*flags).stdout == run(adapter).stdout == run("r.yaml").stdout == expected
    assert run(windowed_checkpoint).stdout != expected
    assert all("using the cached engine" in run(*model).stderr for model in (flags, [adapter]))
    edit_json(adapter / CONFIG, lora_alpha=60)
    assert "since the adapter changed" in run(*flags).stderr
    (tmp_path / "r.yaml").write_text(json.dumps(recipe))
    assert f"has lora {adapter}, where the recipe has None" in refusal("run", "r.yaml", "5")


def test_a_changed_chat_template_comes_with_the_adapter(tmp_path):

    base, saved = tmp_path / "base", tmp_path / "saved"
    for folder in (base, saved):
        folder.mkdir()
        write_tekken(folder, "v7")
        (folder / "chat_template.jinja").write_text("[INST]{{ messages }}")
    assert choose_tokenizer(base, saved, None) == (base, None)
    (template := saved / "chat_template.jinja").write_text("<user>{{ messages }}")
    assert choose_tokenizer(base, saved, None) == (base, template)
    write_tekken(saved, "v13")
    assert choose_tokenizer(base, saved, None) == (saved, template)


A = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, 'peft_type is "IA3"'),
        ({"init_lora_weights": "pissa"}, 'init_lora_weights is "pissa"'),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens is set"),
        ({"use_tomorrows_lora": True}, "use_tomorrows_lora turns on a variant"),
        ({"r": 8}, "has the rank 4"),
        ({"use_dora": True}, "contradicts use_dora"),
        (lambda tensors: tensors.pop(A), "q_proj.lora_B.weight, but not the other"),
        (lambda tensors: tensors.update({A: torch.ones(4, 7)}), f"{A} .* has the shape"),
        (lambda tensors: tensors[A].fill_(torch.nan), f"{A} .* holds NaN"),
        (lambda tensors: tensors.update({"score.weight": torch.ones(2)}), "base: score.weight"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(change, message, adapter, windowed_checkpoint):
    if callable(change):
        edit_tensors(adapter, change, WEIGHTS)
    else:
        edit_json(adapter / CONFIG, **change)
    with pytest.raises(MbuildError, match=message):
        weights_of(windowed_checkpoint, adapter)


@pytest.mark.parametrize("weights", [True, False])
def test_a_quantized_target_is_refused(weights, tmp_path):
    miniature = Miniature("small-3.1-fp8", num_hidden_layers=1)
    base = save_hugging_face(miniature, tmp_path / "base")
    fine_tune(miniature, tmp_path / "layers", target_modules=["v_proj"])
    with pytest.raises(MbuildError, match=r"self_attn.v_proj, which .* stores in fp8"):
        weights_of(base, tmp_path / "layers", weights=weights, quantize="fp8")
    fine_tune(miniature, tmp_path / "head", target_modules=["lm_head"])
    build = BuildConfig(model=str(base), lora=str(tmp_path / "head"), weights=weights)
    assert open_checkpoint(build)[1].layers[0].qkv == "fp8"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves folders as hub repositories, and downloads only the files that are asked for."""
    repositories = {}

    def snapshot(model, revision, allow_patterns):
        (folder := tmp_path / "hub" / model / ("1" * 40)).mkdir(parents=True, exist_ok=True)
        for path in repositories[model].iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, folder)
        return folder

    def names(model, revision):
        return [path.name for path in repositories[model].iterdir()]

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    monkeypatch.setattr("huggingface_hub.list_repo_files", names)
    return repositories


def test_a_hub_adapter_finds_its_hub_base_and_its_side_files(hub, adapter, checkpoint_copy):
    edit_json(adapter / CONFIG, base_model_name_or_path="owner/base")
    hub |= {"owner/adapter": adapter, "owner/base": checkpoint_copy}
    checkpoint, _ = open_checkpoint(BuildConfig(model="owner/adapter"))
    assert checkpoint.source.model == "owner/base"
    assert checkpoint.source.lora.pinned_name == f"owner/adapter@{'1' * 40}"

    names = {f"{stem}_config.json" for stem in ("quantize", "quant", "quantization", "hf_quant")}
    for name in names:
        (checkpoint_copy / name).write_text("{}")
    assert names < {path.name for path in locate("owner/base", weights=False).folder.iterdir()}


def test_gguf_gets_a_message_that_says_what_to_use(hub, windowed_checkpoint, tmp_path):
    (folder := tmp_path / "files").mkdir()
    for name in ("model-Q4_K_M.gguf", "sha256-1234"):
        (folder / name).write_bytes(b"GGUF\3\0\0\0")
    configured = shutil.copytree(folder, tmp_path / "configured")
    shutil.copy(windowed_checkpoint / "config.json", configured)
    hub |= {"owner/bare": folder, "owner/configured": configured}
    for model in (*folder.iterdir(), folder, configured, *hub, "owner/model:Q4_K_M"):
        message = refusal("compile", model, "-o", tmp_path / "engine")
        assert "GGUF format" in message
        assert "--quantize int4" in message
    assert "GGUF format" in refusal("run", folder, "hello")
    with pytest.raises(MbuildError, match="Use the PEFT adapter"):
        weights_of(windowed_checkpoint, folder)
