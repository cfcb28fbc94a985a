"""Writes the checkpoints in this folder. README.md says how to run it."""

import copy
import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from support.miniature import Miniature
from support.stored_weights import FIXTURE_SIZES, digest

PER_MODULE = {
    "model.layers.0.self_attn.v_proj": {"bits": 8},
    "model.layers.0.mlp.down_proj": {"group_size": -1},
    "model.layers.1.mlp.up_proj": {"bits": 16},
    "lm_head": {"bits": 8},
}
AUTO_ROUND = {
    "gptq": ("auto_gptq", {"sym": True, "layer_config": PER_MODULE}),
    "gptq-asymmetric": ("auto_gptq", {"sym": False, "layer_config": PER_MODULE}),
    "awq": (
        "auto_awq",
        {"sym": False, "layer_config": {"model.layers.1.mlp.down_proj": {"bits": 16}}},
    ),
    "auto-round-gptq-v2": ("auto_round:gptqmodel", {"sym": False, "layer_config": PER_MODULE}),
    "auto-round-awq": ("auto_round:auto_awq", {"sym": True}),
}


def auto_round(model, folder, export_format, options):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

    # It requires a tokenizer, which rounding to nearest never uses.
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    options = copy.deepcopy(options) | {"iters": 0, "disable_opt_rtn": True}
    rounder = AutoRound(model, tokenizer, bits=4, group_size=32, device_map="cpu", **options)
    model, _ = rounder.quantize_and_save(str(folder), format=export_format)
    stored, weights = load_file(next(folder.rglob("model.safetensors"))), {}
    for name, module in model.named_modules():
        if f"{name}.qweight" in stored:  # saving may have released the module's own tensors
            for tensor in ("qweight", "qzeros", "scales"):
                setattr(module, tensor, stored[f"{name}.{tensor}"])
        if isinstance(module, WQLinear_GEMM):
            scales = module.scales.float()
            weights[name] = dequantize_gemm(module.qweight, module.qzeros, scales, 4, 32).T
        elif hasattr(module, "qweight"):
            module.scales = module.scales.float()
            module._buffers.pop("g_idx", None)  # with it, forward() takes only square weights
            weights[name] = module(torch.eye(module.infeatures)).T
    return weights


def modelopt(model, folder, mixed):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    config = copy.deepcopy(mtq.NVFP4_DEFAULT_CFG)
    if mixed:
        fp8 = {"num_bits": (4, 3), "axis": None}
        blocks = {"num_bits": (4, 3), "block_sizes": {-1: 32, -2: 32}}
        config["quant_cfg"] += [
            {"quantizer_name": "*self_attn*weight_quantizer", "cfg": fp8},
            {"quantizer_name": "*self_attn*input_quantizer", "cfg": fp8},
            {"quantizer_name": "*layers.0.mlp.down_proj.weight_quantizer", "cfg": blocks},
            {"quantizer_name": "*layers.0.mlp.down_proj.input_quantizer", "enable": False},
            {"quantizer_name": "*layers.1.mlp.down_proj*", "enable": False},
        ]
    tokens = torch.arange(FIXTURE_SIZES["vocab_size"])[None]
    model = mtq.quantize(model, config, lambda model: model(tokens))
    export_hf_checkpoint(model, export_dir=folder)
    stored, weights = load_file(folder / "model.safetensors"), {}
    for name in (key.removesuffix(".weight_scale") for key in stored if key.endswith("t_scale")):
        codes, scale = stored.get(f"{name}.weight"), stored.get(f"{name}.weight_scale")
        if codes is not None and codes.dtype == torch.uint8:
            tensor = NVFP4QTensor(
                torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes
            )
            double_scale = stored[f"{name}.weight_scale_2"]
            weights[name] = tensor.dequantize(
                scale=scale, double_scale=double_scale, block_sizes={-1: 16}
            )
        elif codes is not None:
            sizes = {-1: 32, -2: 32} if scale.numel() > 1 else None
            tensor = FP8QTensor(codes.shape, torch.float32, codes)
            weights[name] = tensor.dequantize(scale=scale.squeeze(), block_sizes=sizes)
    return weights


def write(name):
    model = Miniature("mistral-7b-v0.3", **FIXTURE_SIZES).model.bfloat16()
    destination = Path(__file__).parent / name
    with tempfile.TemporaryDirectory() as scratch:
        if name in AUTO_ROUND:
            weights = auto_round(model, Path(scratch), *AUTO_ROUND[name])
        else:
            weights = modelopt(model, Path(scratch), mixed=name.endswith("mixed"))
        shutil.rmtree(destination, ignore_errors=True)
        destination.mkdir()
        for pattern in ("model.safetensors", "config.json", "*quant*.json"):
            for path in Path(scratch).rglob(pattern):
                shutil.copyfile(path, destination / path.name)
    if name not in AUTO_ROUND:  # two scales multiply, and float32 rounds them by their order
        weights = {module: weight.bfloat16() for module, weight in weights.items()}
    hashes = {module: digest(weight) for module, weight in weights.items()}
    (destination / "dequantized.json").write_text(json.dumps(hashes, indent=1) + "\n")


if __name__ == "__main__":
    for each in sys.argv[1:] or [*AUTO_ROUND, "modelopt-nvfp4", "modelopt-mixed"]:
        write(each)
