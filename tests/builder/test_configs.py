"""Reading the published configs, and the other ways in which the same things are spelled."""

import json
from dataclasses import replace

import pytest

from mbuild.checkpoints.hf_config import read_hf_config
from mbuild.checkpoints.native_config import read_native_config
from mbuild_runtime import MbuildError
from support.cli import mbuild
from support.miniature import CONFIGS, FAMILIES, published

ABSENT = object()
INTERLEAVED = [0, 32768, 32768, 32768] * 9


def read(folder, family, file, **changes):
    content = {k: v for k, v in (published(family, file) | changes).items() if v is not ABSENT}
    (folder / file).write_text(json.dumps(content))
    return (read_hf_config if file == "config.json" else read_native_config)(folder / file).spec


# Large 3 has one layout, and Small 4's two disagree, as test_experts_checkpoints.py shows.
IN_BOTH_LAYOUTS = [
    params
    for params in sorted(CONFIGS.glob("*/params.json"))
    if params.with_name("config.json").exists() and "Small-4" not in params.parent.name
]


@pytest.mark.parametrize("params", IN_BOTH_LAYOUTS, ids=lambda p: p.parent.name)
def test_both_layouts_describe_one_model(params):
    native, hf = read_native_config(params), read_hf_config(params.with_name("config.json"))
    assert replace(hf.spec, max_positions=native.spec.max_positions) == native.spec
    assert (hf.read_vision and hf.read_vision()) == (native.read_vision and native.read_vision())


def test_the_yarn_amplitude(tmp_path):
    assert read(tmp_path, "devstral-2", "config.json").yarn.amplitude == pytest.approx(
        1.41589, 1e-5
    )
    assert read(tmp_path, "ministral-3", "config.json").yarn.amplitude == 1


@pytest.mark.parametrize(
    ("file", "changes", "windows"),
    [
        ("config.json", {}, INTERLEAVED),
        ("config.json", {"model_type": "ministral"}, INTERLEAVED),
        ("config.json", {"layer_types": ABSENT}, [32768] * 36),
        ("config.json", {"layer_types": ABSENT, "sliding_window": None}, [0] * 36),
        ("config.json", {"layer_types": ABSENT, "sliding_window": ABSENT}, [4096] * 36),
        (
            "config.json",
            {"layer_types": ABSENT, "interleaved_sliding_window": [None, 32768, 32768, 32768]},
            INTERLEAVED,
        ),
        ("params.json", {}, INTERLEAVED),
        ("params.json", {"sliding_window": ABSENT}, [0] * 36),
        ("params.json", {"sliding_window": "512"}, [512] * 36),
        ("params.json", {"sliding_window": ABSENT, "_sliding_window": [None, 8]}, [0, 8] * 18),
        ("params.json", {"sliding_window": None, "ragged_attention": "4,8,8"}, [4, 8, 8] * 12),
    ],
)
def test_each_spelling_of_windows(tmp_path, file, changes, windows):
    spec = read(tmp_path, "ministral-8b", file, **changes)
    assert [layer.window for layer in spec.layers] == windows


def test_the_older_rope_block(tmp_path):
    block = published("devstral-2")["rope_parameters"]
    theta, _ = block.pop("rope_theta"), block.pop("rope_type")
    older = {"rope_parameters": ABSENT, "rope_scaling": block, "rope_theta": theta}
    assert read(tmp_path, "devstral-2", "config.json", **older) == read(
        tmp_path, "devstral-2", "config.json"
    )


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"hidden_act": "relu2"}, "hidden_act"),
        ("config.json", {"attention_bias": True}, "attention_bias"),
        ("config.json", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("config.json", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("config.json", {"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ("config.json", {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ("config.json", {"num_key_value_heads": 5}, "does not divide 32 heads"),
        ("config.json", {"hidden_size": "big"}, "hidden_size must be a whole number"),
        ("params.json", {"moe": {"num_experts": 8}}, "moe"),
        ("params.json", {"kv_lora_rank": 512}, "kv_lora_rank"),
        ("params.json", {"_sliding_window": 8}, "both give the windows"),
        ("params.json", {"sliding_window": [None, 8, 8, 8, 8]}, "do not divide the 36 layers"),
        ("params.json", {"dim": ABSENT}, "dim is missing"),
    ],
)
def test_what_we_do_not_implement_is_refused(tmp_path, file, changes, message):
    with pytest.raises(MbuildError, match=message):
        read(tmp_path, "ministral-8b", file, **changes)


def test_a_config_saved_on_windows_reads_the_same(tmp_path):
    path = CONFIGS / FAMILIES["devstral-2"] / "config.json"
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / path.name).write_text(path.read_text(), encoding, newline="\r\n")
        assert read_hf_config(tmp_path / path.name) == read_hf_config(path)


@pytest.mark.parametrize(
    ("family", "count"),
    [
        ("draft", "592,779,136"),
        ("llama", "134,515,008"),
        ("mistral-7b-v0.1", "7,241,732,096"),
        ("mistral-7b-v0.3", "7,248,023,552"),
        ("codestral", "22,247,282,688"),
        ("large-2", "122,610,069,504"),
    ],
)
def test_inspect_counts_the_published_parameters(family, count):
    assert f"{count} parameters" in mbuild("inspect", CONFIGS / FAMILIES[family]).stdout
