"""Estimates how large each input of each linear layer is, with no data set.

A trained model has a few channels that are far larger than the rest, whatever the text, and larger
still at a sequence's first token. So random tokens find them about as well as real text would.
Those tokens pass through the unquantized layers, whose weights are read a slab at a time.
"""

import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from mbuild.models.blocks import Norm
from mbuild.models.decoder import Head, Layer, rotary_frequencies
from mbuild.models.linear import LatentUp, Linear
from mbuild_plugins import reference
from mbuild_runtime.format.spec import DecoderSpec, ExpertsSpec

ReadModule = Callable[[str, int | None], Iterator[tuple[str, Tensor]]]
"""Given a module's name, yields "weight" or "bias" with that tensor's next unquantized rows.

The number selects one expert of a stack.
"""

_SEQUENCES, _LENGTH = 2, 32
_BOS = 1
"""Every Mistral tokenizer starts a sequence with this id."""
_ROWS_AT_ONCE = 128


class Probe:
    """Runs the layers on demand, so that each is still in the page cache when it is quantized.

    It computes in float64, so that a result rounded to BF16 is the same on every machine.
    """

    def __init__(self, spec: DecoderSpec, read: ReadModule) -> None:
        self._spec, self._read = spec, read
        self._mean_squares: dict[tuple[str, int | None], Tensor] = {}
        self._parts, self._parts_run = self._run(), 0

    def importance(self, module: str, expert: int | None = None) -> Tensor | None:
        """Returns the mean square of each input of a module such as `head` or `layers.3.down`.

        It is None for the embedding, and for a module that none of the tokens reached.
        """
        if module == "embedding":
            return None
        layers = int(module.split(".")[1]) + 1 if module.startswith("layers.") else math.inf
        while self._parts_run < layers and next(self._parts, None):
            self._parts_run += 1
        return self._mean_squares.get((module, expert))

    def _run(self) -> Iterator[nn.Module]:
        """Yields each layer, and then the head, when it has run."""
        spec, positions = self._spec, torch.arange(_LENGTH).repeat(_SEQUENCES)
        angles = positions.double().unsqueeze(1) * rotary_frequencies(spec)
        rotary = torch.cat([angles.cos(), angles.sin()], -1)
        rotary = rotary * (spec.yarn.amplitude if spec.yarn else 1.0)
        hidden = self._embed(random_tokens(spec.vocab_size).flatten())
        for n, layer_spec in enumerate(spec.layers):
            with torch.device("meta"):
                layer = _PackedLayer(spec, layer_spec)
            hidden = self._load(layer, f"layers.{n}.")(hidden, rotary, positions)
            yield layer
        with torch.device("meta"):
            head = Head(spec)
        self._load(head, "")
        self._record("head", None, head.norm(hidden))
        yield head

    def _embed(self, tokens: Tensor) -> Tensor:
        hidden, first = torch.empty(len(tokens), self._spec.hidden_size, dtype=torch.float64), 0
        for _, rows in self._read("embedding", None):
            inside = (tokens >= first) & (tokens < first + len(rows))
            hidden[inside] = rows[tokens[inside] - first].double()
            first += len(rows)
        return hidden

    def _load(self, part: nn.Module, prefix: str) -> nn.Module:
        """Gives a module on the meta device its norms' weights, and linear layers that stream."""
        for name, module in list(part.named_modules()):
            if isinstance(module, Norm):
                [(_, weight)] = self._read(prefix + name, None)
                module.weight = nn.Buffer(weight.double())
            elif isinstance(module, LatentUp):
                whole = torch.cat([rows.double() for _, rows in self._read(prefix + name, None)])
                for own, each in module.absorbed(
                    whole, self._spec.heads, self._spec.value_dim
                ).items():
                    setattr(module, own, each)
            elif isinstance(module, Linear):
                part.set_submodule(name, _StreamedLinear(self, prefix + name, module.outputs))
        return part

    def _record(self, module: str, expert: int | None, x: Tensor) -> None:
        mean_squares = x.flatten(0, -2).square().mean(0).bfloat16().float()
        if mean_squares.isfinite().all():  # they are NaN if there are no rows
            self._mean_squares[module, expert] = mean_squares

    def multiply(self, module: str, expert: int | None, x: Tensor) -> Tensor:
        self._record(module, expert, x)
        products, biases = [], []
        for role, rows in self._read(module, expert):
            if role == "bias":
                biases.append(rows)
            else:
                products += [some.double() @ x.T for some in torch.split(rows, _ROWS_AT_ONCE)]
        y = torch.cat(products).T.contiguous()
        return y + torch.cat(biases) if biases else y


class _StreamedLinear(nn.Module):
    def __init__(self, probe: Probe, name: str, outputs: list[int]) -> None:
        super().__init__()
        self.probe, self.name, self.outputs = probe, name, outputs

    def forward(self, x: Tensor, expert: int | None = None) -> Tensor:
        return self.probe.multiply(self.name, expert, x)


class _PackedLayer(Layer):
    """A layer that takes several sequences, one after another."""

    def mask_and_scale(self, q: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        q, visible = super().mask_and_scale(q, positions)
        sequence = (positions == 0).cumsum(0)
        return q, visible & (sequence.unsqueeze(1) == sequence)

    def latent_attention(self, inputs: list[Tensor], **attributes: Any) -> Tensor:
        q, kv, rotary, *weights, positions = inputs
        sequences = zip(*(torch.split(each, _LENGTH) for each in (q, kv, rotary)), strict=True)
        rest = *weights, positions[:_LENGTH]
        return torch.cat(
            [reference.latent_attention(*each, *rest, **attributes) for each in sequences]
        )

    def routed(self, x: Tensor, router_logits: Tensor, experts: ExpertsSpec) -> Tensor:
        """Every expert is measured on every token, since few of them would choose it."""
        choices = reference.choose_experts(router_logits, experts.chosen)
        shares = router_logits.gather(1, choices).softmax(1) * experts.routed_scale
        shares, total = (
            torch.zeros_like(router_logits).scatter(1, choices, shares),
            torch.zeros_like(x),
        )
        for n in range(experts.count):
            total += shares[:, n, None] * self.experts_down(
                reference.swiglu(self.experts_gate_up(x, n)), n
            )
        return total


def random_tokens(vocab_size: int) -> Tensor:
    """Returns [sequences, length] ids. Low ids are commoner in text, and so they are here too.

    The lowest are left out, because most of them are control tokens that were never trained.
    """
    draw = random.Random(0).random
    tokens = [int(vocab_size / 32 ** draw()) for _ in range(_SEQUENCES * _LENGTH - 1)]
    return torch.tensor([_BOS, *tokens]).clamp(max=vocab_size - 1).view(_SEQUENCES, _LENGTH)
