"""`--quantize int4` and `--quantize int8`: the probe, the choice of formats, and the engines."""

import copy

import pytest
import torch

from mbuild.checkpoints.layouts import HUGGING_FACE
from mbuild.quantize import probe
from mbuild.quantize.formats import INT4, INT8
from mbuild_runtime import Engine
from support.cli import compile_engine
from support.layouts import save_hugging_face, save_native
from support.miniature import VOCABULARY, Miniature
from support.parity import BF16_GAP, GREEDY, assert_agrees, mean_gap, random_prompts
from support.stored_weights import FIXTURES, dequantized, held_tensors, opened

SIZES = {"num_hidden_layers": 2, "intermediate_size": 192}


@pytest.fixture(scope="module")
def miniature():
    """Its 80 channels end in half a group. A few of them are large, as in a trained model."""
    miniature = Miniature("mistral-7b-v0.3", **SIZES)
    for name, weight in miniature.model.named_parameters():
        if name.endswith("layernorm.weight"):
            weight.data[7::32] *= 4
    return miniature


@pytest.fixture(scope="module")
def checkpoint(miniature, tmp_path_factory):
    return save_hugging_face(miniature, tmp_path_factory.mktemp("checkpoint"))


def with_weights_of(checkpoint, model):
    model = copy.deepcopy(model)
    for name, weight in dequantized(checkpoint).items():
        module = model.get_submodule(name)
        module.weight.data = weight[:, : module.weight.shape[1]]
    return model


def test_the_probe_sees_the_inputs_that_transformers_does(miniature, checkpoint):
    model, seen = copy.deepcopy(miniature.model), {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            key = name.removeprefix("model.")
            module.register_forward_pre_hook(lambda _, x, key=key: seen.update({key: x[0]}))
    with torch.inference_mode():
        model(probe.random_tokens(VOCABULARY))
    source = opened(checkpoint, quantize="int4")
    for module in source.spec.weight_formats.keys() - {"embedding"}:
        expected = seen[HUGGING_FACE.stored_modules(module)[0]].square().mean((0, 1))
        torch.testing.assert_close(source._probe.importance(module), expected, rtol=0.01, atol=0)
    assert source._probe.importance("layers.1.never_run") is None


def test_the_probe_brings_the_model_closer(miniature, checkpoint, monkeypatch):
    tokens = torch.tensor(random_prompts(64, 64))

    @torch.inference_mode()
    def error():
        model = with_weights_of(opened(checkpoint, quantize="int4"), miniature.model)
        return (model(tokens).logits - miniature.model(tokens).logits).norm()

    probed = error()
    monkeypatch.setattr(probe.Probe, "importance", lambda *_: None)
    assert probed < 0.95 * error()


def test_both_layouts_and_one_module_alone_give_the_same_bytes(miniature, checkpoint, tmp_path):
    expected = held_tensors(opened(checkpoint, quantize="int4"))
    native = held_tensors(opened(save_native(miniature, tmp_path / "native"), quantize="int4"))
    torch.testing.assert_close(native, expected, rtol=0, atol=0)
    alone = dict(opened(checkpoint, quantize="int4").stream(only="layers.1.down"))
    torch.testing.assert_close(alone, {name: expected[name] for name in alone}, rtol=0, atol=0)
    assert len(alone) == len(INT4.tensors)


@pytest.mark.parametrize(("quantize", "target"), [("int4", INT4), ("int8", INT8)])
def test_the_formats_follow_from_the_config(checkpoint, quantize, target):
    spec = opened(checkpoint, quantize=quantize).spec
    assert opened(checkpoint, weights=False, quantize=quantize).spec == spec
    assert spec.embedding_format == spec.head_format == INT8.name
    assert spec.format_of("layers.1.gate_up") == target.name


def test_a_quantized_weight_is_rounded_again_only_to_fewer_bits(tmp_path, capsys):
    fp8 = save_hugging_face(Miniature("devstral-small-2", **SIZES), tmp_path)
    stored = opened(fp8, text_only=True)
    assert opened(fp8, quantize="int8").spec.layers == stored.spec.layers
    awq = FIXTURES / "awq"
    assert opened(awq, quantize="int4").spec.layers[0].down == opened(awq).spec.layers[0].down
    assert "Rounding twice" not in capsys.readouterr().err

    narrowed = opened(fp8, quantize="int4", text_only=True)
    assert "Rounding twice" in capsys.readouterr().err
    assert narrowed.spec.format_of("layers.1.gate_up") == INT4.name
    before = dequantized(stored)
    for name, weight in dequantized(narrowed).items():
        assert (weight - before[name]).norm() < 0.1 * before[name].norm()


def test_an_engine_on_two_ranks_computes_with_the_rounded_weights(miniature, checkpoint, tmp_path):
    folder = compile_engine(checkpoint, tmp_path / "engine", "--quantize", "int4", "--tp", "2")
    with Engine(folder) as engine:
        results = engine.generate(random_prompts(5, 40), GREEDY)
    rounded = with_weights_of(opened(checkpoint, quantize="int4"), miniature.model)
    assert_agrees(rounded, results, BF16_GAP)
    assert mean_gap(miniature.model, results) > 2 * mean_gap(rounded, results)
