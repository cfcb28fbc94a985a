"""A grammar's mask that comes late must not disturb a GPU engine, which plans one step ahead."""

import itertools
from dataclasses import replace

from mbuild_runtime import Engine
from mbuild_runtime.grammar.masks import MaskFiller
from mbuild_runtime.grammar.matcher import GrammarMatcher
from support.cli import compile_engine
from support.gpu_models import PARAMS, SMALL
from support.layouts import save_hugging_face
from support.miniature import Miniature
from support.parity import BF16_GAP, assert_agrees, random_prompts
from support.tekken import TEKKEN_VOCABULARY, write_tekken


def test_a_request_sits_out_and_then_goes_on(use_gpu, own_sku, tmp_path, monkeypatch):
    miniature = Miniature("ministral-8b", vocab_size=TEKKEN_VOCABULARY, num_hidden_layers=2)
    write_tekken(checkpoint := save_hugging_face(miniature, tmp_path / "checkpoint"), "v13")
    folder = compile_engine(checkpoint, tmp_path / "engine", "--target", own_sku)
    use_gpu(own_sku)

    # Every other mask looks late to the step that needs it.
    late, wait, is_ready = itertools.cycle([True, False]), MaskFiller.wait, GrammarMatcher.is_ready
    pretences = []

    def wait_and_pretend(self):
        wait(self)
        pretences.append(next(late))

    def unless_pretending(self):
        return not (pretences and pretences.pop()) and is_ready.fget(self)

    monkeypatch.setattr(MaskFiller, "wait", wait_and_pretend)
    monkeypatch.setattr(GrammarMatcher, "is_ready", property(unless_pretending))
    params = [replace(PARAMS, regex="[0-9]+x{99}", max_tokens=3), replace(PARAMS, max_tokens=4)]
    with Engine(folder, **SMALL) as engine:
        results = engine.generate(random_prompts(5, 3), params)
    assert results[0].text[0].isdigit()
    assert [len(result.token_ids) for result in results] == [3, 4]
    assert_agrees(miniature.model, results, BF16_GAP)
