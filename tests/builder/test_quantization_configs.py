"""Which quantization settings are read, and which are refused by name."""

import pytest
import transformers
from compressed_tensors.quantization import QuantizationConfig

from mbuild_runtime import MbuildError
from support.layouts import edit_json
from support.quantizers import scheme, with_weights
from support.stored_weights import opened


def compressed(group, weights=None, **more):
    block = QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"]).model_dump()
    block["config_groups"]["group_0"]["weights"] |= weights or {}
    return block | more


def gptq(**changes):
    return transformers.GPTQConfig(4).to_dict() | changes


def awq(**changes):
    return transformers.AwqConfig().to_dict() | changes


@pytest.fixture
def spec_for(tmp_path):
    def spec(block, key="quantization_config"):
        transformers.MistralConfig(num_hidden_layers=2).save_pretrained(tmp_path)
        edit_json(tmp_path / "config.json", **{key: block})
        return opened(tmp_path, weights=False).spec

    return spec


READ = [
    (gptq(), "int4_g128_f16"),
    (gptq(bits=8, group_size=32, sym=False), "int8_g32_f16_asym"),
    (gptq(checkpoint_format="gptq_v2", format="gptq_v2", meta={"uri": "x"}), "int4_g128_f16"),
    (gptq(group_size=1024), "int4_g256_f16"),
    (gptq(desc_act=True, group_size=-1), "int4_channel_f16"),
    (gptq(desc_act=True, static_groups=True), "int4_g128_f16"),
    (awq(), "int4_g128_f16_asym"),
    (awq(version="GEMM", backend="autoawq", do_fuse=False), "int4_g128_f16_asym"),
    (compressed(scheme("W4A16"), {"actorder": "weight"}), "int4_g128_bf16"),
    (compressed(scheme("W4A16"), sparsity_config={}, transform_config={}), "int4_g128_bf16"),
    (compressed(scheme("NVFP4A16")), "nvfp4"),
    (compressed(with_weights("W4A16", "re:.*mlp")), "int4_g128_bf16"),
    (transformers.FineGrainedFP8Config().to_dict(), "fp8_g128_f32"),
]


@pytest.mark.parametrize(("block", "held"), READ)
def test_settings_that_are_read(spec_for, block, held, capsys):
    spec = spec_for(block)
    assert (spec.layers[1].down, spec.head_format, spec.embedding_format) == (held, "bf16", "bf16")
    assert "not using" not in capsys.readouterr().err


def test_an_unknown_calibration_setting_gets_a_note(spec_for, capsys):
    assert spec_for(gptq(hessian_chunks=4)) == spec_for(gptq())
    assert "not using quantization_config.hessian_chunks" in capsys.readouterr().err


REFUSED = [
    (gptq(bits=3), "bits is 3.*3-bit weights"),
    (gptq(desc_act=True), "desc_act is true.*act-order"),
    (gptq(group_size=24), "group_size is 24.*multiple of 16"),
    (gptq(checkpoint_format="marlin"), "checkpoint_format .*Marlin"),
    (gptq(dynamic={"+:.*down_proj": {"bits": 2}}), "down_proj.bits is 2"),
    (gptq(dynamic={"-:(": {}}), "bad pattern"),
    (gptq(rotation="hadamard"), "rotated weights"),
    (gptq(pack_dtype="int16"), "pack_dtype"),
    (awq(version="gemv"), 'version is "gemv"'),
    (awq(bits=8), "bits is 8.*AWQ"),
    (compressed(scheme("W4A16"), {"actorder": "group"}), 'actorder is "group".*act-order'),
    (compressed(scheme("W4A16"), {"num_bits": 6}), "6-bit weights"),
    (compressed(scheme("W4A16"), format="marlin-24"), "Marlin"),
    (compressed(scheme("W8A8"), sparsity_config={"format": "sparse-24-bitmask"}), "sparse"),
    (compressed(scheme("MXFP4")), "MXFP4"),
    (compressed(scheme("MXFP8")), "MXFP8"),
    ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ.*NVFP4"),
    ({"quant_method": "auto-round", "data_type": "mx_fp"}, "floating-point formats"),
    ({"quant_method": "auto-round", "act_bits": 8}, "act_bits is 8"),
    ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size must be"),
    ({"quant_method": "exl3"}, "EXL3.*--quantize int4"),
    ({"load_in_4bit": True}, "bitsandbytes.*--quantize int4"),
]


@pytest.mark.parametrize(("block", "message"), REFUSED)
def test_settings_that_are_refused(spec_for, block, message):
    with pytest.raises(MbuildError, match=message):
        spec_for(block)


def test_mlx_is_refused(spec_for):
    with pytest.raises(MbuildError, match="does not read MLX"):
        spec_for({"group_size": 64, "bits": 4}, "quantization")
