"""A config's key is refused only if it would change the result."""

import json

import pytest
import torch
import transformers

from mbuild.checkpoints.hf_config import read_hf_config
from mbuild.checkpoints.native_config import read_native_config
from mbuild.models.decoder import rotary_frequencies
from mbuild_runtime import MbuildError
from support.miniature import FAMILIES, Miniature, published, text_of


def read(folder, content):
    native = "dim" in content or "n_layers" in content
    (path := folder / ("params.json" if native else "config.json")).write_text(json.dumps(content))
    config = (read_native_config if native else read_hf_config)(path)
    return config.spec, config.read_vision and config.read_vision()


@pytest.mark.filterwarnings("ignore:.*mscale_all_dim")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_config_that_transformers_saved_again_reads_the_same(family, tmp_path):
    expected = read(tmp_path, published(family))
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    for use_diff in (True, False):
        spec, vision = read(tmp_path, json.loads(config.to_json_string(use_diff)))
        # Mistral3Config says that its head is tied, and the stored tensors then overrule it.
        assert (vars(spec) | {"tied_head": expected[0].tied_head}, vision) == (
            vars(expected[0]),
            expected[1],
        )


LEFTOVERS = {
    "_attn_implementation": "flash_attention_2",
    "_flash_attn_2_enabled": True,
    "attention_probs_dropout_prob": 0.1,
    "attn_pdrop": 0.1,
    "auto_map": {"AutoModel": "modeling.Mistral"},
    "eoi_token_id": 13,
    "gradient_checkpointing": True,
    "id2label": {"0": "LABEL_0"},
    "layer_norm_eps": 1e-12,
    "max_sequence_length": 4096,
    "max_window_layers": 28,
    "neftune_noise_alpha": 5,
    "num_layers_trained": 4,
    "router_aux_loss_coef": 0.001,
    "tensor_parallel": 8,
    "top_k": 50,
    "unsloth_fixed": True,
    "use_flash_attention_2": True,
    "use_fused_rope": True,
}


@pytest.mark.parametrize("file", ["config.json", "params.json"])
def test_leftovers_of_other_tools_are_noted(file, tmp_path, capsys):
    content = published("small-3.1", file)
    expected = read(tmp_path, content)
    for block in (content, *(value for value in content.values() if isinstance(value, dict))):
        block.update(LEFTOVERS)
        if "rope_theta" in block:
            block["Rope_Theta"] = 5.0
    assert read(tmp_path, content) == expected
    assert "unsloth_fixed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "file", "block", "key", "wrong"),
    [
        ("small-3.1", "config.json", "text_config", "rope_theta", "Rope_Theta"),
        ("small-3.1", "config.json", "text_config", "rope_theta", "rope_theta "),
        ("small-3.1", "config.json", "text_config", "rope_theta", "theta"),
        ("small-3.1", "config.json", "text_config", "sliding_window", "slidingWindow"),
        ("small-3.1", "config.json", "text_config", "sliding_window", "window_size"),
        ("small-3.1", "config.json", "text_config", "rms_norm_eps", "norm_eps"),
        ("small-3.1", "config.json", "text_config", "rms_norm_eps", "RMS-Norm-Eps"),
        ("small-3.1", "config.json", "text_config", "head_dim", "head_dims"),
        ("small-3.1", "config.json", "vision_config", "hidden_act", "hidden_activation"),
        ("small-3.1", "config.json", "", "projector_hidden_act", "Projector_Hidden_Act"),
        ("llama", "config.json", "", "max_position_embeddings", "max_position_embedding"),
        ("llama", "config.json", "", "rope_theta", "Rope_Theta"),
        ("devstral-2", "config.json", "", "rope_parameters", "rope_paramters"),
        ("devstral-2", "config.json", "rope_parameters", "rope_theta", "Rope_Theta"),
        ("devstral-2", "config.json", "", "quantization_config", "quantisation_config"),
        ("ministral-8b", "config.json", "", "layer_types", "layer_type"),
        ("ministral-8b", "params.json", "", "rope_theta", "ROPE_THETA"),
        ("ministral-8b", "params.json", "", "sliding_window", "sliding_windows"),
        ("ministral-8b", "params.json", "", "norm_eps", "Norm_Eps"),
        ("ministral-3", "params.json", "", "yarn", "YaRN"),
        ("ministral-3", "params.json", "", "llama_4_scaling", "llama4_scaling"),
        ("ministral-3", "params.json", "yarn", "apply_scale", "apply_scales"),
        ("small-3.1", "params.json", "vision_encoder", "adapter_bias", "adaptor_bias"),
    ],
)
def test_a_misspelt_key_that_hides_a_default_is_named(family, file, block, key, wrong, tmp_path):
    content = published(family, file)
    fields = content[block] if block else content
    fields[wrong] = fields.pop(key)
    with pytest.raises(MbuildError, match=wrong):
        read(tmp_path, content)


@pytest.mark.parametrize(
    "changes",
    [
        {"rotary_pct": 0.25},
        {"rope_interleaved": True},
        {"logit_scale": 0.0625},
        {"final_logit_softcapping": 30},
        {"embedding_multiplier": 12},
        {"use_qk_norm": True},
        {"num_local_experts": 8},
        {"is_causal": False},
        {"rope_scaling": {"type": "dynamic", "factor": 2}},
    ],
    ids=str,
)
def test_other_maths_is_refused(changes, tmp_path):
    with pytest.raises(MbuildError, match=next(iter(changes))):
        read(tmp_path, published("ministral-8b") | changes)


YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}
LLAMA_3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_scaling": {"rope_type": "default", "factor": 4.0}},
        {"rope_scaling": LLAMA_3},
        {"rope_scaling": YARN | {"finetuned": True}},
        {"rope_scaling": YARN | {"truncate": False}},
        {"rope_scaling": YARN, "original_max_position_embeddings": 64},
        {"rope_scaling": {}},
    ],
    ids=str,
)
def test_rope_frequencies_are_transformers(changes, tmp_path):
    config = Miniature("llama", num_hidden_layers=1, head_dim=64).config | changes
    spec, _ = read(tmp_path, config)
    theirs = Miniature.build(config).model.rotary_emb
    torch.testing.assert_close(rotary_frequencies(spec), theirs.inv_freq, rtol=1e-5, atol=0)
    assert (spec.yarn.amplitude if spec.yarn else 1) == pytest.approx(theirs.attention_scaling)


def test_the_keys_that_vllm_makes_of_params_json_mean_the_same(tmp_path):
    config, params = published("ministral-3"), published("ministral-3", "params.json")
    expected = read(tmp_path, config)
    rope = text_of(config)["rope_parameters"]
    del rope["mscale"], rope["llama_4_scaling_beta"]
    rope["apply_yarn_scaling"] = params["yarn"]["apply_scale"]
    text_of(config)["llama_4_scaling"] = params["llama_4_scaling"]
    assert read(tmp_path, config) == expected

    expected = read(tmp_path, params)
    params["multimodal"] = {"vision_encoder_args": params.pop("vision_encoder")}
    assert read(tmp_path, params) == expected
    params["multimodal"]["whisper_model_args"] = {"encoder_args": {"dim": 1280}}
    with pytest.raises(MbuildError, match="whisper_model_args"):
        read(tmp_path, params)


def test_a_trainers_class_name_and_a_decoder_with_no_type(tmp_path):
    config = published("small-3.1")
    expected = read(tmp_path, config)
    del config["text_config"]["model_type"]
    config["rope_parameters"] = {"rope_theta": 5.0}  # transformers reads only the decoder's
    config["architectures"] = ["FSDPMistral3ForConditionalGeneration"]
    assert read(tmp_path, config) == expected
    with pytest.raises(MbuildError, match="MistralForSequenceClassification"):
        read(tmp_path, config | {"architectures": ["MistralForSequenceClassification"]})
