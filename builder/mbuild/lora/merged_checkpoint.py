"""A checkpoint whose weights stream with a LoRA adapter merged into them."""

from dataclasses import replace
from functools import lru_cache
from typing import Literal

from mbuild.checkpoints.checkpoint import Checkpoint
from mbuild.checkpoints.config import Config
from mbuild.checkpoints.inventory import Inventory, formats_in_config
from mbuild.checkpoints.locate import Location
from mbuild.checkpoints.tensors import read_tensor
from mbuild.checkpoints.tokenizer import end_tokens
from mbuild.lora.adapter import Adapter
from mbuild.lora.edits import EMBEDDING, HEAD, Edit, Projection, read_edits
from mbuild.lora.merge import RowOrder, merged_module
from mbuild.lora.tied_head import share_tied_edits, stays_tied
from mbuild.models.encoder import PREFIX
from mbuild.utils.progress import note
from mbuild_plugins.weight_formats.bf16 import BF16
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.spec import DecoderSpec, VisionSpec

_TENSORS_OF_A_MODULE = 4


class MergedCheckpoint(Checkpoint):
    def __init__(
        self,
        location: Location,
        adapter: Adapter,
        quantize: str | None = None,
        text_only: bool = False,
        kv_dtype: Literal["bf16", "fp8"] = "bf16",
    ) -> None:
        self.adapter = adapter
        # Each slab of a module needs the same matrices, and the next module needs none of them.
        self._read = lru_cache(_TENSORS_OF_A_MODULE)(lambda stored: read_tensor(stored).float())
        super().__init__(location, quantize, text_only, kv_dtype)
        self.source = replace(self.source, lora=adapter.source)
        ends = {token for token in end_tokens(adapter.folder) if token < self.spec.vocab_size}
        ends |= set(self.spec.eos_token_ids)
        self.spec = replace(self.spec, eos_token_ids=tuple(sorted(ends)))

    def _take_inventory(
        self, config: Config, vision: VisionSpec | None
    ) -> tuple[Config, Inventory]:
        config, stored = super()._take_inventory(config, vision)
        base, modules = replace(config.spec, vision=vision), dict(stored.modules)
        left_out = config.read_vision is not None and vision is None
        edits, vocabulary = read_edits(self.adapter, base, encoder_left_out=left_out)
        self._refuse_quantized(edits, config, stored)
        self._describe(edits, base)

        if base.tied_head:
            share_tied_edits(edits)
        if vocabulary != base.vocab_size:
            self._check_resized(edits, vocabulary, base)
        tied = base.tied_head and "head" not in modules
        if tied and stays_tied(edits[EMBEDDING], edits[HEAD]):
            del edits[HEAD]
        elif tied:
            note("the adapter makes the head differ from the embedding, so they are no longer tied")
            tied = False
            modules |= {"head": modules["embedding"]} if modules else {}
        config = replace(config, spec=replace(config.spec, vocab_size=vocabulary, tied_head=tied))

        for (module, index), edit in edits.items() if modules else ():
            parts = modules[module] = list(modules[module])
            order = self._row_order((module, index), edit, base)
            parts[index] = merged_module(parts[index], edit, order, self._read)
        return config, replace(stored, modules=modules)

    def _refuse_quantized(
        self, edits: dict[Projection, Edit], config: Config, stored: Inventory
    ) -> None:
        """Merging would have to widen such a weight, or round it a second time."""
        for (module, index), edit in edits.items():
            if parts := stored.modules.get(module, stored.modules.get("embedding")):  # a tied head
                name = parts[index].format.name
            else:
                name = formats_in_config(config, self.location.layout, module)[index]
            if edit.changes_weight and name != BF16.name:
                raise MbuildError(
                    f"the adapter changes {edit.name}, which {self.location.model} stores in "
                    f"{name}, and mbuild never quantizes a weight twice. Give the unquantized "
                    "release of that model as the base, and add --quantize"
                )

    def _describe(self, edits: dict[Projection, Edit], spec: DecoderSpec) -> None:
        """The count of layers shows an adapter that was trained on a shallower model."""
        layers = {module.split(".")[1] for module, _ in edits if module.startswith("layers.")}
        text = f"merging the adapter {self.adapter.source.model} into {len(edits)} modules, "
        text += f"in {len(layers)} of the decoder's {len(spec.layers)} layers"
        if self.adapter.settings.base not in (None, self.location.model):
            text += f". It was trained on {self.adapter.settings.base}"
        note(text)

    def _check_resized(self, edits: dict[Projection, Edit], size: int, base: DecoderSpec) -> None:
        for projection in (EMBEDDING, HEAD):
            if projection not in edits or not edits[projection].replacement:
                raise MbuildError(
                    f"the adapter {self.adapter.source.model} changes the vocabulary from "
                    f"{base.vocab_size} to {size} tokens, but does not hold the whole "
                    f"{projection[0]}: save it with save_embedding_layers=True"
                )
        note(f"the adapter changes the vocabulary from {base.vocab_size:,} to {size:,} tokens")

    def _row_order(self, projection: Projection, edit: Edit, spec: DecoderSpec) -> RowOrder:
        module, index = projection
        interleaved = self.location.layout.rotates_neighbours
        if (
            not module.endswith(".qkv")
            or index == 2
            or edit.layout.rotates_neighbours == interleaved
        ):
            return RowOrder()
        owner = spec.vision if spec.vision and module.startswith(PREFIX) else spec
        return RowOrder(owner.head_dim, interleaved)
