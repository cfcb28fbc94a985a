"""Writes a miniature in each file layout and FP8 format. It shares no code with the builder."""

import copy
import json
import re

import torch
from safetensors.torch import load_file, save_file

_NATIVE_NAMES = {
    r"^(language_model\.)?model\.": "",
    r"^(language_model\.)?lm_head": "output",
    r"^embed_tokens": "tok_embeddings",
    r"(self_attn|attention)\.([qkvo])_proj": r"attention.w\2",
    r"self_attn": "attention",
    r"q_([ab])_proj": r"wq_\1",
    r"kv_a_proj": "wkv_a",
    r"kv_b_proj": "wkv_b",
    r"_a_layernorm": "_a_norm",
    r"block_sparse_moe": "feed_forward",
    r"(experts(\.\d+)?)\.gate_proj": r"\1.w1",
    r"(experts(\.\d+)?)\.down_proj": r"\1.w2",
    r"(experts(\.\d+)?)\.up_proj": r"\1.w3",
    r"mlp\.(gate\.|experts|shared_experts)": r"\1",
    r"(mlp|feed_forward)\.gate_proj": "feed_forward.w1",
    r"(mlp|feed_forward)\.down_proj": "feed_forward.w2",
    r"(mlp|feed_forward)\.up_proj": "feed_forward.w3",
    r"input_layernorm": "attention_norm",
    r"post_attention_layernorm": "ffn_norm",
    r"^vision_tower": "vision_encoder",
    r"^multi_modal_projector\.norm": "pre_mm_projector_norm",
    r"^multi_modal_projector\.patch_merger": "patch_merger",
    r"^multi_modal_projector\.linear_1": "vision_language_adapter.w_in",
    r"^multi_modal_projector\.linear_2": "vision_language_adapter.w_out",
    r"weight_scale_inv$": "qscale_weight",
    r"activation_scale$": "qscale_act",
}
_PROJECTION = re.compile(r".*layers\.\d+\.(self_attn|mlp)\.\w+_proj\.weight")
_LARGEST_ACTIVATION = 24


def save_hugging_face(miniature, folder, *, shard_size="9GB"):
    """Saves the Hugging Face layout, in FP8 if the published config says so."""
    copy.deepcopy(miniature.model).bfloat16().save_pretrained(folder, max_shard_size=shard_size)
    (folder / "config.json").write_text(json.dumps(miniature.config))
    if quantization := miniature.config.get("quantization_config"):
        edit_tensors(folder, lambda tensors: _quantize(tensors, quantization["quant_method"]))
    return folder


def save_native(miniature, folder):
    source = save_hugging_face(miniature, folder.with_name(f"{folder.name}-hf"))
    return to_native(source, folder, miniature.params)


def to_native(source, folder, params, *, reorder=True):
    """Writes a Hugging Face checkpoint's tensors in the native layout, with these `params`.

    Without `reorder`, the rows of Q and K stay as they are, which makes another model.
    """
    tower, tensors = params.get("vision_encoder"), {}
    for name, tensor in load_file(source / "model.safetensors").items():
        by_row = (
            re.search(r"[qk]_proj\.(weight(_scale|_packed)?|bias)$", name) and tensor.numel() > 1
        )
        if reorder and by_row:
            head_dim = params["head_dim"]
            if name.startswith("vision_tower"):
                head_dim = tower["hidden_size"] // tower["num_attention_heads"]
            interleaved = torch.arange(len(tensor)).view(-1, 2, head_dim // 2).transpose(1, 2)
            tensor = tensor[interleaved.flatten()]
        tensors[native_name(name)] = tensor
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "consolidated.safetensors")
    (folder / "params.json").write_text(json.dumps(params))
    return folder


def native_name(name):
    for pattern, replacement in _NATIVE_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def stored_weights_in(model, folder):
    """Gives the model the FP8 weights that the folder holds, with no need of compressed-tensors."""
    stored, weights = load_file(folder / "model.safetensors"), dict(model.named_parameters())
    for name in filter(_PROJECTION.fullmatch, stored):
        [own] = [w for key, w in weights.items() if key.endswith(name[name.index(".layers.") :])]
        scale = stored.get(f"{name}_scale", stored.get(f"{name}_scale_inv"))
        own.data = stored[name].float() * scale.float()


def with_fp8_weights(model):
    """Returns a copy whose projections are rounded to FP8 row by row, as --quantize fp8 does."""
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        if _PROJECTION.fullmatch(name):
            scale = weight.data.abs().amax(1, keepdim=True) / 448
            weight.data = (weight.data / scale).to(torch.float8_e4m3fn).float() * scale
    return model


def edit_tensors(folder, edit, file="model.safetensors"):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / file).items()}
    edit(tensors)
    save_file(tensors, folder / file, metadata={"format": "pt"})


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _quantize(tensors, method):
    for name in filter(_PROJECTION.fullmatch, list(tensors)):
        weight, module = tensors[name].float(), name.removesuffix(".weight")
        if method == "fp8":
            scale = tensors[f"{module}.weight_scale_inv"] = (weight.abs().max() / 448).bfloat16()
            tensors[f"{module}.activation_scale"] = torch.tensor(
                _LARGEST_ACTIVATION / 448
            ).bfloat16()
        else:
            scale = (weight.abs().amax(1, keepdim=True) / 448).bfloat16()
            tensors[f"{module}.weight_scale"] = scale
        tensors[name] = (weight / scale.float()).clamp(-448, 448).to(torch.float8_e4m3fn)
