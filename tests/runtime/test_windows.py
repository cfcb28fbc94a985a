"""Tests that the KV cache pages behind a sliding window are freed."""

from mbuild_runtime import Engine, SamplingParams
from support.cli import compile_engine, mbuild
from support.layouts import save_hugging_face
from support.miniature import CONFIGS, FAMILIES, Miniature
from support.parity import BF16_GAP, assert_agrees, random_prompts


def test_eight_windows_run_in_under_40_percent_of_the_pages(tmp_path):
    window = 256
    miniature = Miniature("ministral-8b")
    miniature.config["sliding_window"] = window
    folder = compile_engine(save_hugging_face(miniature, tmp_path / "hf"), tmp_path / "engine")
    full_attention_pages = 4 * 8 * window // 16
    pages = int(0.39 * full_attention_pages)
    params = SamplingParams(max_tokens=32, temperature=0, logprobs=5, ignore_eos=True)
    with Engine(folder, kv_cache_bytes=pages * 2048) as engine:
        [result] = engine.generate(random_prompts(8 * window - 32), params)
        assert engine.stats().total_pages == pages
        assert engine.stats().preemptions == 0
    assert len(result.token_ids) == 32
    assert_agrees(miniature.model, [result], BF16_GAP)


def test_inspect_shows_ministral_8b_at_44_percent():
    shown = mbuild("inspect", CONFIGS / FAMILIES["ministral-8b"]).stdout
    assert "for 131,072 tokens, 44% of what full attention would hold" in shown
    assert "9 x full attention, 27 x window 32,768" in shown
    assert "8,019,808,256 parameters" in shown
