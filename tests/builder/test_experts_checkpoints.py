"""The configs and tensors of models with experts or latent attention. Nothing here is traced."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from mbuild.checkpoints.hf_config import read_hf_config
from mbuild.checkpoints.native_config import read_native_config
from mbuild.graph.shard import degrees
from mbuild.lora.adapter import open_adapter
from mbuild.lora.merged_checkpoint import MergedCheckpoint
from mbuild.models.declared import declared_weights
from mbuild.quantize import probe
from mbuild.verify.routing import Routing
from mbuild_runtime import MbuildError
from mbuild_runtime.executors.kv_cache import KvGeometry
from mbuild_runtime.format.tensor_file import StoredTensor
from support.cli import mbuild, refusal
from support.experts import LARGE_3, ExpertsMiniature, save_experts, unstacked
from support.layouts import edit_json, edit_tensors
from support.miniature import CONFIGS, FAMILIES, VOCABULARY, published, text_of
from support.quantizers import with_weights
from support.stored_weights import held_tensors, opened

SMALL_4 = CONFIGS / FAMILIES["small-4"]
pytestmark = pytest.mark.filterwarnings("ignore:.*mscale_all_dim")


def read(tmp_path, family, file, moe=None, **changes):
    content = published(family, file)
    text_of(content).update(changes)
    content.get("moe", {}).update(moe or {})
    (tmp_path / file).write_text(json.dumps(content))
    return (read_hf_config if file == "config.json" else read_native_config)(tmp_path / file).spec


@pytest.mark.parametrize(
    ("folder", "total", "active"),
    [
        (CONFIGS / FAMILIES["mixtral"], 46.7, 12.9),
        (CONFIGS / FAMILIES["mixtral-8x22b"], 140.6, 39.2),
        (SMALL_4, 119.4, 7.1),
        (LARGE_3, 676.0, 42.5),
        (CONFIGS / FAMILIES["medium-3.5"], 127.7, None),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_inspect_counts_billions_of_parameters(folder, total, active):
    rows = (line.split()[:2] for line in mbuild("inspect", folder).stdout.splitlines())
    counts = {row: text.replace(",", "") for row, text in rows if row in ("weights", "active")}
    billions = {row: round(int(count) / 1e9, 1) for row, count in counts.items()}
    assert (billions["weights"], billions.get("active")) == (total, active)


@pytest.mark.parametrize("folder", [CONFIGS / FAMILIES["mixtral"], SMALL_4, LARGE_3])
def test_a_token_takes_two_flops_for_each_active_weight(folder):
    spec = read_native_config(folder / "params.json").spec
    weights = declared_weights(spec)
    in_layers = (w for name, w in weights.items() if name.startswith("layers.") and w.ndim == 2)
    assert spec.flops_per_token == 2 * (sum(w.numel() for w in in_layers) - spec.idle_parameters)


def test_the_cache_holds_the_latent_and_the_rotary_key_on_every_rank():
    spec = read_native_config(SMALL_4 / "params.json").spec
    for tp in (1, 8):
        assert KvGeometry(replace(spec, tp=tp)).bytes_for(1024) == 1024 * 36 * 320 * 2
    assert degrees(spec) == [1, 2, 4, 8, 16, 32]
    assert "4096 channels of an expert" in refusal("inspect", LARGE_3, "--tp", 3)


def test_small_4s_two_configs_differ_in_the_softmax_scale_alone(tmp_path):
    native = read_native_config(SMALL_4 / "params.json").spec
    with pytest.warns(UserWarning, match="softmax scale 2.206 times as large"):
        hf = read_hf_config(SMALL_4 / "config.json").spec
    assert native.latent.softmax_scale == 128**-0.5
    assert hf.latent.softmax_scale == pytest.approx(2.206 * 128**-0.5, 1e-4)
    assert replace(hf, latent=native.latent) == native
    assert read(tmp_path, "small-4", "config.json", rope_parameters=None) == hf

    rope = text_of(published("small-4"))["rope_parameters"]
    rope |= {"mscale_all_dim": 0, "attention_factor": 1}
    assert read(tmp_path, "small-4", "config.json", rope_parameters=rope) == native
    yarn = published("small-4", "params.json")["yarn"] | {"apply_scale": True}
    assert read(tmp_path, "small-4", "params.json", yarn=yarn) == hf


@pytest.mark.parametrize("file", ["params.json", "config.json"])
@pytest.mark.parametrize(
    "key", ["dsa", "nope", "kv_sharing", "lerope", "ssmax_scaling", "softmax_tanh_gating", "mtp"]
)
def test_large_4_is_refused_by_name(tmp_path, file, key):
    with pytest.raises(MbuildError, match=f"{key} is a feature of Mistral Large 4"):
        read(tmp_path, "small-4", file, **{key: {"on": 1}})
    assert read(tmp_path, "small-4", file, **{key: None}).latent


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("params.json", {"moe": {"route_every_n": 2}}),
        ("params.json", {"moe": {"num_expert_groups": 8}}),
        ("params.json", {"moe": {"use_load_balancing_bias": True}}),
        ("params.json", {"moe": {"renorm_strategy": "SCORES"}}),
        ("params.json", {"moe": {"num_experts_per_tok": 129}}),
        ("params.json", {"moe": {"num_experts": 10**6}}),
        ("params.json", {"moe": {"expert_hidden_dim": 100}}),
        ("params.json", {"moe": {"sigmoid_routing": True}}),
        ("params.json", {"activation": "gelu"}),
        ("params.json", {"sliding_window": 64}),
        ("params.json", {"kv_lora_rank": 4096}),
        ("params.json", {"v_head_dim": None}),
        ("config.json", {"n_group": 8}),
        ("config.json", {"norm_topk_prob": False}),
        ("config.json", {"scoring_func": "sigmoid"}),
        ("config.json", {"q_lora_rank": None}),
        ("config.json", {"v_head_dim": 72}),
        ("config.json", {"attention_bias": True}),
    ],
    ids=str,
)
def test_other_maths_is_refused_by_name(tmp_path, file, changes):
    with pytest.raises(MbuildError, match=next(iter(changes.get("moe", changes)))):
        read(tmp_path, "small-4", file, **changes)


@pytest.fixture(scope="module")
def small_4():
    return ExpertsMiniature("small-4")


def assert_same(first, second):
    assert first.spec == second.spec
    ours, theirs = held_tensors(first), held_tensors(second)
    assert ours.keys() == theirs.keys() == declared_weights(first.spec).keys()
    assert all(torch.equal(ours[name].float(), theirs[name].float()) for name in ours)


@pytest.mark.parametrize(
    ("family", "weights"),
    [
        ("mixtral", None),
        ("small-4", "fp8"),
        ("large-3", with_weights("FP8_BLOCK", block_structure=[32, 32])),
        pytest.param("mixtral", with_weights("NVFP4"), marks=pytest.mark.clients),
    ],
    ids=["mixtral", "small-4", "large-3", "nvfp4"],
)
def test_both_layouts_give_the_same_engine(family, weights, tmp_path):
    miniature = ExpertsMiniature(family)
    save_experts(miniature, tmp_path / "hf", weights=weights)
    save_experts(miniature, tmp_path / "native", weights=weights, native=True)
    assert_same(opened(tmp_path / "hf"), opened(tmp_path / "native"))
    for folder in (tmp_path / "hf", tmp_path / "native"):  # so --prebuilt fits
        spec = opened(folder).spec
        for file in folder.glob("*.safetensors"):
            file.unlink()
        assert opened(folder, weights=False).spec == spec


@pytest.mark.parametrize("shape", [(12,), (12, 2, 1)], ids=str)
def test_each_shape_of_a_stacks_scales(small_4, shape, tmp_path):
    save_experts(small_4, tmp_path, weights="fp8")
    name, held = (
        "model.layers.0.mlp.experts.gate_up_proj_scale_inv",
        "layers.0.experts_gate_up.scale",
    )
    scales = torch.rand(shape) + 1
    edit_tensors(tmp_path, lambda tensors: tensors.update({name: scales}))
    expected = scales.flatten().repeat_interleave(12 * 128 // scales.numel())
    assert torch.equal(held_tensors(opened(tmp_path))[held], expected)

    edit_tensors(tmp_path, lambda tensors: tensors.update({name: scales[1:].clone()}))
    with pytest.raises(MbuildError, match=r"cannot be divided among .* of 12 experts"):
        opened(tmp_path)


def test_stacks_in_blocks(small_4, tmp_path):
    blocks = with_weights("FP8_BLOCK", block_structure=[32, 32])
    save_experts(small_4, tmp_path / "apart", weights=blocks)
    tensors = load_file(tmp_path / "apart/model.safetensors")
    for stack in [f"model.layers.{n}.mlp.experts.{s}" for n in (0, 1) for s in ("gate_up", "down")]:
        stem, _, projections = stack.rpartition(".")
        for suffix, own in {"": "weight", "_scale": "weight_scale"}.items():
            names = [
                f"{stem}.{n}.{p}_proj.{own}" for n in range(12) for p in projections.split("_")
            ]
            tensors[f"{stack}_proj{suffix}"] = torch.cat([*map(tensors.pop, names)]).unflatten(
                0, (12, -1)
            )
    (tmp_path / "config.json").write_text((tmp_path / "apart/config.json").read_text())
    save_file(tensors, tmp_path / "model.safetensors")
    assert_same(opened(tmp_path), opened(tmp_path / "apart"))

    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    wider = json.loads(json.dumps(settings["config_groups"]["group_0"]))
    wider["weights"]["block_structure"], wider["targets"] = (
        [48, 32],
        ["re:.*experts.\\d+.(gate|up)"],
    )
    settings["config_groups"]["wider"] = wider
    edit_json(tmp_path / "config.json", quantization_config=settings)
    with pytest.raises(MbuildError, match="would span both the gate and the up"):
        opened(tmp_path)


def test_experts_in_several_formats_and_a_quantized_router_are_dequantized(
    small_4, tmp_path, capsys
):
    save_experts(small_4, tmp_path)

    def quantize_two(tensors):
        apart = unstacked(tensors)
        tensors.clear()
        tensors.update(apart)
        for name in ("model.layers.0.mlp.experts.3.up_proj", "model.layers.0.mlp.gate"):
            tensors[f"{name}.weight"] = (tensors[f"{name}.weight"] * 64).to(torch.float8_e4m3fn)
            tensors[f"{name}.weight_scale"] = torch.tensor(1 / 64)

    before = held_tensors(opened(tmp_path))
    edit_tensors(tmp_path, quantize_two)
    after = held_tensors(opened(tmp_path))
    torch.testing.assert_close(after, before, rtol=2**-4, atol=1e-4)
    said = capsys.readouterr().err
    assert "these experts differ" in said
    assert "a router only in BF16" in said

    edit_tensors(
        tmp_path, lambda tensors: tensors.pop("model.layers.1.mlp.experts.11.down_proj.weight")
    )
    with pytest.raises(MbuildError, match=r"layers.1.mlp.experts.11.down_proj.weight is missing"):
        opened(tmp_path)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_stack_is_read_one_expert_at_a_time(small_4, quantize, tmp_path, monkeypatch):
    save_experts(small_4, tmp_path)
    sizes, read = [], StoredTensor.read

    def counted(tensor, *rows):
        values = read(tensor, *rows)
        sizes.extend([values.size] if ".experts." in tensor.name else [])
        return values

    monkeypatch.setattr(StoredTensor, "read", counted)
    list(opened(tmp_path, quantize=quantize).stream("layers.0.experts_gate_up"))
    assert len(sizes) >= 2 * 12
    assert max(sizes) <= 64 * 80 * 2  # the bytes of one projection


def test_an_adapter_on_a_router_and_one_expert(tmp_path):
    miniature, base, adapter = ExpertsMiniature("mixtral"), tmp_path / "base", tmp_path / "adapter"
    save_experts(miniature, base)
    expected, tensors = held_tensors(opened(base)), {}
    for module, held, rows in [
        ("gate", "router", slice(0, 8)),
        ("experts.5.w3", "experts_gate_up", slice(11 * 64, 12 * 64)),
    ]:
        weight, name = expected[f"layers.1.{held}.weight"][rows], f"layers.1.feed_forward.{module}"
        a, b = torch.eye(4, 80), torch.arange(4.0 * len(weight)).view(-1, 4) / 64
        tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
        weight.copy_(weight.float() + 2 * b @ a)
    adapter.mkdir()
    save_file(tensors, adapter / "lora.safetensors")
    (adapter / "params.json").write_text(json.dumps(miniature.params))
    merged = MergedCheckpoint(opened(base).location, open_adapter(str(adapter)))
    torch.testing.assert_close(held_tensors(merged), expected, rtol=0, atol=0)


def test_the_probe_sees_the_inputs_that_transformers_does(small_4, tmp_path):
    model, seen = save_experts(small_4, tmp_path), {}
    layer = model.model.layers[1]
    modules = {
        "out": layer.self_attn.o_proj,
        "q_up": layer.self_attn.q_b_proj,
        "experts": layer.mlp,
    }
    hooks = [
        module.register_forward_pre_hook(lambda _, x, name=name: seen.update({name: x[0]}))
        for name, module in modules.items()
    ]
    with torch.inference_mode():
        model(probe.random_tokens(VOCABULARY))
        gate, up = (seen["experts"] @ layer.mlp.experts.gate_up_proj[5].T).chunk(2, -1)
    for hook in hooks:
        hook.remove()
    source = opened(tmp_path, quantize="int4")
    for module, expert, inputs in [
        ("out", None, seen["out"]),
        ("q_up", None, seen["q_up"]),
        ("experts_gate_up", 5, seen["experts"]),
        ("experts_down", 5, torch.nn.functional.silu(gate) * up),
    ]:
        found = source._probe.importance(f"layers.1.{module}", expert)
        torch.testing.assert_close(found, inputs.square().mean((0, 1)), rtol=0.01, atol=0)


def test_a_reference_follows_the_engine_only_in_a_near_tie():
    engines = torch.tensor([[3.0, 2, 1, 0], [3, 1, 2, 0], [3, 0, 1, 2]])
    own = torch.tensor([[3.0, 2, 1, 0], [3, 2, 1.9, 0], [3, 2, 1, 0]])
    routing = Routing({7: engines.numpy()}, chosen=2, limit=0.1)
    assert routing.follow(7, own).tolist() == [[0, 1], [0, 2], [0, 1]]
    assert "of 3 choices, 1 differ" in routing.summary("it")
    with pytest.raises(MbuildError, match="layer 7 sends token 2 to an expert that it scores 107%"):
        routing.check("it")
