"""Miniatures with experts: Mixtral, and Small 4 and Large 3, which have latent attention too.

`save_experts` writes one in any layout and weight format, and shares no code with the builder.
"""

import copy
import json
import re
from functools import cached_property, partial
from itertools import product

import torch
from safetensors.torch import load_file, save_file

from support.layouts import native_name, save_hugging_face, to_native
from support.miniature import CONFIGS, VOCABULARY, YARN_LENGTH, Miniature, text_of
from support.parity import gaps

EXPERT_FAMILIES = ("mixtral", "small-4", "large-3")
LARGE_3 = CONFIGS / "Mistral-Large-3-675B-Instruct-2512"
NEAR_TIE = 2**-6
"""Two router logits that differ by less than this share of their size are within BF16 rounding."""
LATENT_SIZES = {
    "q_lora_rank": 32,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
_MISTRAL4_SIZES = LATENT_SIZES | {
    "head_dim": 40,
    "qk_head_dim": 40,
    "num_key_value_heads": 4,
    "intermediate_size": 192,
    "moe_intermediate_size": 64,
    "n_routed_experts": 12,
    "routed_scaling_factor": 1.25,
}
_SIZES = {
    "mixtral": {"intermediate_size": 64},
    "small-4": _MISTRAL4_SIZES,
    "large-3": _MISTRAL4_SIZES | {"first_k_dense_replace": 1},
}
_MOE_KEYS = {
    "num_experts": "n_routed_experts",
    "expert_hidden_dim": "moe_intermediate_size",
    "routed_scale": "routed_scaling_factor",
    "first_k_dense_replace": "first_k_dense_replace",
}
_LINEAR = re.compile(r".*layers\.\d+\.(self_attn|mlp|block_sparse_moe)\.(?!.*norm).*\.weight")
_STACK = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")
_STACKS_SCALES = re.compile(_STACK.pattern + "_(scale_inv|activation_scale)")


class ExpertsMiniature(Miniature):
    """Its config.json has the softmax scale of its params.json, and no quantization.

    Large 3 has no config.json, so it takes Small 4's with its own RoPE and dense layers.
    """

    def __init__(self, family, *, images=False, **sizes):
        sizes = {"num_hidden_layers": 2, "vocab_size": VOCABULARY} | _SIZES[family] | sizes
        super().__init__("mixtral" if family == "mixtral" else "small-4", **sizes)
        self.name, self.images = family, images
        self.config.pop("quantization_config", None)
        if family == "mixtral":
            return
        text = text_of(self.config)
        factor = self._published_params()["yarn"]["factor"]
        text["max_position_embeddings"] = YARN_LENGTH * factor
        text["rope_parameters"] |= {
            "factor": float(factor),
            "max_position_embeddings": text["max_position_embeddings"],
            "partial_rotary_factor": text["qk_rope_head_dim"] / text["head_dim"],
            "mscale_all_dim": 0.0,
            "attention_factor": 1.0,
        }
        self.config = self.config if images else text

    def _published_params(self):
        if self.name == "large-3":
            return json.loads((LARGE_3 / "params.json").read_text())
        return super()._published_params()

    @cached_property
    def params(self):
        params, text = super().params, text_of(self.config)
        for key in (
            "quantization",
            "quantization_config",
            *([] if self.images else ["vision_encoder"]),
        ):
            params.pop(key, None)
        if self.name != "mixtral":
            params |= {key: text[key] for key in LATENT_SIZES}
            params["moe"] |= {native: text[key] for native, key in _MOE_KEYS.items()}
        return params

    def without_shared_experts(self):
        model = copy.deepcopy(self.model)
        for name, weight in model.named_parameters():
            if "shared_experts.down_proj" in name:
                weight.data.zero_()
        return model


def save_experts(miniature, folder, *, native=False, weights=None):
    """Saves the miniature, and returns the transformers model with the weights that were stored.

    `weights` is None for BF16, "fp8" for Small 4's static scales, or a compressed-tensors scheme.
    Like Large 3's, such a scheme leaves out the routers and the latents' down-projections.
    """
    save_hugging_face(miniature, folder)
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    config, params, model = dict(miniature.config), dict(miniature.params), miniature.model
    if weights == "fp8":
        model = _with_weights(model, _to_static_fp8(tensors))
        config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "static"}
        config["quantization_config"]["weight_block_size"] = None
        params["quantization"] = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
    if native or weights not in (None, "fp8"):
        tensors = unstacked(tensors)
    if weights not in (None, "fp8"):
        settings, dequantized = _compress(tensors, weights)
        model = _with_weights(model, dequantized)
        config["quantization_config"] = params["quantization_config"] = settings
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    if native:
        to_native(folder, folder, params)
        for name in ("model.safetensors", "config.json"):
            (folder / name).unlink()
    return model


def unstacked(tensors):
    """Gives each expert's projections tensors of their own, as quantizers and Mistral do."""
    result = {}
    for name, tensor in tensors.items():
        if not (found := _STACK.fullmatch(name) or _STACKS_SCALES.fullmatch(name)):
            result[name] = tensor
            continue
        stem, stack, *scale = found.groups()
        projections = stack.split("_")
        suffix = scale[0].replace("scale_inv", "weight_scale_inv") if scale else "weight"
        for n, expert in enumerate(tensor):
            for k, projection in enumerate(projections):
                own = expert.squeeze() if scale else expert.chunk(len(projections))[k]
                result[f"{stem}.{n}.{projection}_proj.{suffix}"] = own.clone()
    return result


def _to_static_fp8(tensors):
    """Each matrix gets one scale. Those of a stack have the shapes in transformers' FP8Experts."""
    dequantized = {}
    for name, weight in list(tensors.items()):
        if _STACK.fullmatch(name):
            scale = (weight.abs().amax((1, 2), keepdim=True) / 448).bfloat16()
            tensors[f"{name}_activation_scale"] = torch.full([len(weight)], 24 / 448)
        elif _LINEAR.fullmatch(name) and not name.endswith(".gate.weight"):
            scale = (weight.abs().max() / 448).bfloat16()
            tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(24 / 448)
        else:
            continue
        tensors[f"{name}_scale_inv"] = scale
        tensors[name] = (weight.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        dequantized[name] = tensors[name].float() * scale.float()
    return unstacked(dequantized)


def _compress(tensors, scheme):
    """Has compressed-tensors quantize the matrices. Returns its config and dequantized weights."""
    from support.quantizers import compressed  # so that tests/gpu runs without that package

    root = torch.nn.Module()
    for name in filter(_LINEAR.fullmatch, list(tensors)):
        *parents, leaf, _ = name.split(".")
        parent = root
        for part in parents:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        parent.add_module(leaf, torch.nn.Linear(*reversed(tensors[name].shape), bias=False))
        getattr(parent, leaf).weight.data = tensors.pop(name)
    ignore = json.loads((LARGE_3 / "params.json").read_text())["quantization_config"]["ignore"]
    compressor = compressed(root, scheme, ignore=ignore)
    tensors |= {name: tensor.clone().contiguous() for name, tensor in root.state_dict().items()}
    compressor.decompress_model(root)
    settings = compressor.quantization_config.model_dump(mode="json") | {"ignore": ignore}
    return settings, {name: w for name, w in root.state_dict().items() if name.endswith(".weight")}


def _with_weights(model, stored):
    """Returns a copy of the model with these matrices, which are named as a checkpoint's are."""

    def key(name):
        return native_name(name[name.index("layers.") :]).replace("feed_forward.", "")

    model, stored = copy.deepcopy(model), {key(name): each for name, each in stored.items()}
    for name, weight in model.named_parameters():
        if found := _STACK.fullmatch(name):
            names = [
                f"{found[1]}.{n}.{projection}_proj.weight"
                for n in range(len(weight))
                for projection in found[2].split("_")
            ]
            weight.data = torch.cat([stored[key(each)] for each in names]).float().view_as(weight)
        elif _LINEAR.fullmatch(name) and key(name) in stored:
            weight.data = stored[key(name)].float()
    return model


def _take_runner_up(token, _router, _inputs, output):
    """Gives a token its next best expert in place of its last, if the two are in a near-tie."""
    logits, weights, choices = output
    scores, ranked = logits[token].sort(descending=True)
    last = choices.shape[1] - 1
    if scores[last] - scores[last + 1] < NEAR_TIE * scores.square().mean().sqrt():
        choices[token][choices[token] == ranked[last]] = ranked[last + 1]
    return logits, weights, choices


def _gaps_through_near_ties(model, result, limit, images):
    """A token that is past the limit may match the other outcome of one of its own near-ties."""
    found = gaps(model, result, **images)
    routers = [module for name, module in model.named_modules() if name.endswith("mlp.gate")]
    for n, router in product([n for n, gap in enumerate(found) if gap > limit], routers):
        with router.register_forward_hook(partial(_take_runner_up, n - len(found))):
            found[n] = min(found[n], gaps(model, result, **images)[n])
    return found


def assert_mostly_agrees(model, results, limit, images=None):
    """Bounds the mean gap, and that of nine tokens in ten: a near-tie affects later tokens.

    `mbuild verify` follows the engine through every such tie, and so checks every token.
    """
    pairs = zip(results, images or [{}] * len(results), strict=True)
    found = torch.tensor(
        [gap for each, image in pairs for gap in _gaps_through_near_ties(model, each, limit, image)]
    )
    assert found.mean() < limit, f"the mean gap is {found.mean():.3f}"
    assert found.quantile(0.9) < 2 * limit, f"a tenth of the gaps pass {found.quantile(0.9):.3f}"
