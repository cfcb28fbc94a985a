"""The launcher of a mixture of experts: six launches, whose grids depend only on the bucket."""

from dataclasses import replace
from typing import Any

from mbuild_plugins.gpu.launch import Launch, Symbol, Tactic, ceil_div, power_of_two
from mbuild_plugins.gpu.launchers.call import OpCall, Tensor, Workspace
from mbuild_plugins.gpu.launchers.gemm import Gemm
from mbuild_plugins.gpu.launchers.quantized import QuantizedGemm
from mbuild_plugins.gpu.launchers.routing import Routing
from mbuild_plugins.gpu.launchers.rowwise import warps_for
from mbuild_plugins.gpu.tiles import GemmTile

_BLOCK = 2048
_Choice = tuple[Tactic, GemmTile]


def experts(codes: str | None, call: OpCall) -> list[Tactic]:
    """`codes` is None for BF16 and FP8. Tactic n pairs the nth best tactics of the two GEMMs."""
    layer = _Layer(codes, call)
    first, second = list(layer.gate_up.best().items()), list(layer.down.best().items())
    return [
        layer.tactic(first[min(n, len(first) - 1)], second[min(n, len(second) - 1)])
        for n in range(max(len(first), len(second)))
    ]


class _Layer:
    def __init__(self, codes: str | None, call: OpCall) -> None:
        self.codes, self.call, self.launch = codes, call, call.config.launch
        tokens, self.hidden = call.tensors["x"].shape
        self.size, chosen = int(call.attributes["expert_size"]), int(call.attributes["chosen"])
        self.routing = Routing(tokens, chosen, call.tensors["router_logits"].shape[1])
        self.w8a8 = bool(call.attributes.get("quantize_input"))
        self.x_dtype = "F8_E4M3" if self.w8a8 else "BF16"
        self.gate_up = self._gemm("gate_up_", self.hidden, 2 * self.size)
        self.down = self._gemm("down_", self.size, self.hidden)

    def _gemm(self, stack: str, inputs: int, outputs: int) -> Gemm:
        """The GEMM sees one expert's weight, and a row for each pair."""
        tensors = {
            role.removeprefix(stack): replace(tensor, shape=(outputs, *tensor.shape[1:]))
            for role, tensor in self.call.tensors.items()
            if role.startswith(stack)
        }
        tensors["x"] = Tensor.named("x", self.x_dtype, self.routing.pairs, inputs)
        tensors["out"] = Tensor.named("out", "BF16", self.routing.pairs, outputs)
        attributes = {**self.call.attributes, "quantize_input": 0}
        call = replace(self.call, tensors=tensors, attributes=attributes)
        if self.codes:
            return QuantizedGemm(self.codes, call, self.routing)
        return Gemm(call, self.routing)

    def tactic(self, first: _Choice, second: _Choice) -> Tactic:
        routing, workspace, x = self.routing, Workspace(), self.call.tensors["x"]
        choices, weights = (workspace.take(dtype, routing.pairs) for dtype in ("I32", "F32"))
        lists = {
            "pair_lists": workspace.take("I32", routing.experts, routing.pairs),
            "pair_counts": workspace.take("I32", power_of_two(routing.experts)),
        }
        codes = workspace.take("F8_E4M3", *x.shape) if self.w8a8 else None
        gated = workspace.take(self.x_dtype, routing.pairs, self.size)
        # Both GEMMs use the same memory for their rows' scales, and for their results.
        scales = workspace.take("F32", routing.pairs) if self.w8a8 else None
        widths = ((first[0].splits, 2 * self.size), (second[0].splits, self.hidden))
        row_size = max(width * (2 * splits if splits > 1 else 1) for splits, width in widths)
        product = workspace.take("BF16", routing.pairs, row_size)
        sums = replace(product, dtype="F32")

        def multiply(gemm: Gemm, choice: _Choice, rows: Tensor, pairs_per_row: int) -> Launch:
            (tactic, tile), grouping = choice, {**lists, "pairs_per_row": pairs_per_row}
            out = sums if tactic.splits > 1 else product
            gemm.grouping |= grouping
            gemm.out = replace(gemm.out, address=product.address)
            return gemm.multiply(tile, tactic.splits, rows, scales, out)

        def result(choice: _Choice) -> dict[str, Any]:
            splits = choice[0].splits
            return {"product": product, "partial_sums": sums, "splits": splits, "choices": choices}

        launches = (
            self._choose(choices, weights, codes, scales),
            self._list_pairs(choices, lists),
            multiply(self.gate_up, first, codes or x, routing.chosen),
            self._swiglu(result(first), gated, scales),
            multiply(self.down, second, gated, 1),
            self._combine(result(second), weights),
        )
        multiprocessors = self.call.config.sku.multiprocessors
        seconds = first[0].estimate(multiprocessors) + second[0].estimate(multiprocessors)
        name = f"{first[0].name}, then {second[0].name}"
        return Tactic(name, launches, workspace.used, other_seconds=seconds)

    def _choose(
        self, choices: Tensor, weights: Tensor, codes: Tensor | None, scales: Tensor | None
    ) -> Launch:
        block = power_of_two(self.hidden)
        return self.launch(
            "experts.choose",
            (self.routing.tokens,),
            warps=min(warps_for(block, 16), 16) if self.w8a8 else 1,
            router_logits=self.call.tensors["router_logits"],
            choices=choices,
            pair_weights=weights,
            x=self.call.tensors["x"] if self.w8a8 else None,
            codes=codes,
            pair_scales=scales,
            sequence_offsets=Tensor.named("sequence_offsets", "I32"),
            sequences=Symbol("sequences"),
            routed_scale=float(self.call.attributes["routed_scale"]),
            EXPERTS=self.routing.experts,
            CHOSEN=self.routing.chosen,
            WIDTH=self.hidden,
            BLOCK_EXPERTS=power_of_two(self.routing.experts),
            BLOCK=block,
            OVERLAP=self.call.overlap,
        )

    def _list_pairs(self, choices: Tensor, lists: dict[str, Any]) -> Launch:
        return self.launch(
            "experts.list_pairs",
            (power_of_two(self.routing.experts),),
            warps=8,
            choices=choices,
            **lists,
            pairs=self.routing.pairs,
            BLOCK=_BLOCK,
            OVERLAP=self.call.overlap,
        )

    def _swiglu(self, result: dict[str, Any], gated: Tensor, scales: Tensor | None) -> Launch:
        block = power_of_two(self.size if self.w8a8 else min(self.size, _BLOCK))
        return self.launch(
            "experts.swiglu",
            (self.routing.pairs, ceil_div(self.size, block)),
            warps=min(warps_for(block, 8), 16),
            **result,
            out=gated,
            out_scale=scales,
            WIDTH=self.size,
            BLOCK=block,
            OVERLAP=self.call.overlap,
        )

    def _combine(self, result: dict[str, Any], weights: Tensor) -> Launch:
        block_chosen = power_of_two(self.routing.chosen)
        block = max(_BLOCK // block_chosen, 16)
        return self.launch(
            "experts.combine",
            (self.routing.tokens, ceil_div(self.hidden, block)),
            **result,
            pair_weights=weights,
            out=self.call.tensors["out"],
            CHOSEN=self.routing.chosen,
            WIDTH=self.hidden,
            BLOCK_CHOSEN=block_chosen,
            BLOCK=block,
            OVERLAP=self.call.overlap,
        )
