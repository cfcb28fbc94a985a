"""Matches an adapter's tensors to our modules, and checks them from their headers alone."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mbuild.checkpoints.layouts import LAYOUTS, Layout
from mbuild.checkpoints.tensors import FLOATS
from mbuild.lora.adapter import Adapter
from mbuild.models.blocks import Norm
from mbuild.models.declared import declared_modules
from mbuild.models.encoder import PREFIX
from mbuild.models.linear import Linear
from mbuild.utils.progress import note
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.spec import DecoderSpec
from mbuild_runtime.format.tensor_file import StoredTensor

Projection = tuple[str, int]
"""One of our modules, and the index of one of the stored modules that are stacked into it."""
EMBEDDING, HEAD = ("embedding", 0), ("head", 0)

_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|module)\.")
# Versions of transformers have nested a multimodal model's decoder and encoder in several ways.
_PREFIX = re.compile(r"^((base_model|model|language_model)\.)*")
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)(?:\.token_adapter)?"
    r"(?:\.(?P<holder>lora_\w+|trainable_tokens_delta|modules_to_save|original_module|base_layer)"
    r"(?:\.(?P<adapter>(?!weight$|bias$)[^.]+))?)?"
    r"(?:\.(?P<parameter>weight|bias))?"
)
_ROLES = {
    ("lora_A", "weight"): "a",
    ("lora_B", "weight"): "b",
    ("lora_B", "bias"): "b_bias",
    ("lora_embedding_A", "weight"): "embedding_a",
    ("lora_embedding_B", "weight"): "embedding_b",
    ("lora_magnitude_vector", "weight"): "magnitude",
    ("trainable_tokens_delta", "weight"): "tokens",
    ("modules_to_save", "weight"): "trained",
    ("modules_to_save", "bias"): "bias",
    (None, "bias"): "bias",
    ("base_layer", "bias"): "bias",
    (None, "weight"): "base",
    ("base_layer", "weight"): "base",
    ("original_module", "weight"): "base",
}
_PAIRS = {"a": "b", "b": "a", "embedding_a": "embedding_b", "embedding_b": "embedding_a"}


@dataclass(frozen=True)
class Edit:
    """What an adapter does to one projection or norm.

    `tensors` may have these roles, which apply in this order:

    - `base` replaces the weight, in a tied head too. peft saves it with a resized vocabulary.
    - `trained` replaces the weight of this module alone. It is one of `modules_to_save`.
    - `tokens` replaces the rows at `token_indices`.
    - `a` and `b` add scale * b @ a. `embedding_a` and `embedding_b` add that product's transpose.
    - `magnitude` is DoRA's norm of each output.
    - `bias` replaces the bias, and `b_bias` adds scale times itself to it.
    """

    name: str
    layout: Layout
    """The layout whose names the adapter uses, which decides the order of Q's and K's rows."""
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    scale: float = 1
    token_indices: tuple[int, ...] = ()

    @property
    def replacement(self) -> StoredTensor | None:
        return self.tensors.get("trained") or self.tensors.get("base")

    @property
    def changes_weight(self) -> bool:
        return bool(self.tensors.keys() - {"bias", "b_bias"})


def read_edits(
    adapter: Adapter, spec: DecoderSpec, *, encoder_left_out: bool
) -> tuple[dict[Projection, Edit], int]:
    """Returns the edits, and the size of the vocabulary, which a fine-tune may have changed."""
    if adapter.settings.base_layers not in (None, len(spec.layers)):
        raise MbuildError(
            f"the adapter {adapter.source.model} was trained on a model of "
            f"{adapter.settings.base_layers} layers, and the base has {len(spec.layers)}"
        )
    edits = _group_by_module(adapter, spec, encoder_left_out)
    replaced = (edits[each].replacement for each in (EMBEDDING, HEAD) if each in edits)
    sizes = (tensor.shape[0] for tensor in replaced if tensor and len(tensor.shape) == 2)
    vocabulary = next(sizes, 0) or spec.vocab_size
    modules = declared_modules(replace(spec, vocab_size=vocabulary))
    for projection, edit in edits.items():
        edit = _with_settings(edit, adapter)
        edits[projection] = edit
        _check_shapes(edit, _shapes(projection, modules[projection[0]], edit, spec))
        if any(index >= vocabulary for index in edit.token_indices):
            raise MbuildError(
                f"the adapter's trainable_token_indices reach past the {vocabulary} tokens"
            )
    return edits, vocabulary


def _group_by_module(
    adapter: Adapter, spec: DecoderSpec, encoder_left_out: bool
) -> dict[Projection, Edit]:
    projections = {
        spelling: ((module, index), layout)
        for module in declared_modules(spec)
        for layout in LAYOUTS
        for index, stored in enumerate(layout.stored_modules(module, spec.experts))
        for spelling in layout.spellings(stored)
    }
    edits: dict[Projection, Edit] = {}
    adapter_names, unmatched, left_out = set(), [], []
    # A module's copy comes last, since peft may save it a second time under the module's own name.
    for name in sorted(adapter.tensors, key=lambda name: (".modules_to_save." in name, name)):
        key = _KEY.fullmatch(_WRAPPERS.sub("", name))
        stored = _PREFIX.sub("", key["module"]) if key else ""
        if encoder_left_out and any(layout.is_vision(f"{stored}.") for layout in LAYOUTS):
            left_out.append(name)
            continue
        role = key and _ROLES.get((key["holder"], key["parameter"] or "weight"))
        if not key or not role or stored not in projections:
            unmatched.append(name)
            continue
        if key["adapter"]:
            adapter_names.add(key["adapter"])
        if role == "base" and not key["holder"] and adapter.settings.saves_a_copy_of(key["module"]):
            role = "trained"
        projection, layout = projections[stored]
        edit = edits.setdefault(projection, Edit(key["module"], layout))
        first = edit.tensors.get(role)
        if layout is not edit.layout or (first and key["holder"] != "modules_to_save"):
            other = first or next(iter(edit.tensors.values()))
            raise MbuildError(f"{adapter.weights} holds both {other.name} and {name}")
        edit.tensors[role] = adapter.tensors[name]

    if len(adapter_names) > 1:
        names = ", ".join(sorted(adapter_names))
        raise MbuildError(f"{adapter.weights} holds several adapters: {names}")
    if unmatched:
        more = f" and {len(unmatched) - 3} more" if len(unmatched) > 3 else ""
        raise MbuildError(
            f"{adapter.weights} holds tensors that match no module of the base: "
            f"{', '.join(unmatched[:3])}{more}"
        )
    if left_out:
        note(f"leaving out the adapter's {len(left_out)} tensors for the image encoder")
    elif not edits:
        raise MbuildError(f"{adapter.weights} holds no tensors")
    return edits


def _with_settings(edit: Edit, adapter: Adapter) -> Edit:
    """Adds what the config says about the module, and checks that its tensors agree."""
    settings, tensors = adapter.settings, edit.tensors
    where = f"in {adapter.weights}, {edit.name}"
    for role, partner in _PAIRS.items():
        if role in tensors and partner not in tensors:
            raise MbuildError(f"{where} has {tensors[role].name}, but not the other LoRA matrix")
    if "tokens" in tensors:
        found = [rows for end, rows in settings.token_indices.items() if edit.name.endswith(end)]
        # A tied head has the embedding's rows.
        if not (found := found or list(settings.token_indices.values())):
            raise MbuildError(f"{where} has trained tokens, but no trainable_token_indices")
        edit = replace(edit, token_indices=found[0])

    if (a := tensors.get("a") or tensors.get("embedding_a")) is None:
        if extra := tensors.get("magnitude") or tensors.get("b_bias"):
            raise MbuildError(f"{where} has {extra.name}, but no LoRA matrices")
        return edit
    if len(a.shape) < 2 or 0 in a.shape:
        raise MbuildError(
            f"the tensor {a.name} in {a.path} has the shape {list(a.shape)}, and is not a matrix. "
            "DeepSpeed ZeRO-3 and FSDP save such tensors unless their shards are gathered first"
        )
    if (rank := settings.rank_of(edit.name)) not in (None, a.shape[0]):
        raise MbuildError(
            f"the tensor {a.name} in {a.path} has the rank {a.shape[0]}, "
            f"where the adapter's config gives it {rank:g}"
        )
    if key := settings.key_that_excludes(edit.name):
        raise MbuildError(f"{where} has LoRA matrices, but the config's {key} leaves it out")
    if settings.dora != ("magnitude" in tensors):
        has = "no" if settings.dora else "a"
        raise MbuildError(f"{where} has {has} lora_magnitude_vector, which contradicts use_dora")
    return replace(edit, scale=settings.scale_of(edit.name, a.shape[0]))


def _shapes(
    projection: Projection, module: Linear | Norm, edit: Edit, spec: DecoderSpec
) -> dict[str, Sequence[int]]:
    """Returns the shape of each role that this module can have."""
    if isinstance(module, Norm):
        return dict.fromkeys(("base", "trained"), module.weight.shape)
    outputs, inputs, ones = module.outputs[projection[1]], [module.inputs], []
    if spec.vision and projection[0] == f"{PREFIX}patches":  # a convolution
        inputs, ones = [3, spec.vision.patch_size, spec.vision.patch_size], [1, 1]
    a = edit.tensors.get("a") or edit.tensors.get("embedding_a")
    rank = a.shape[0] if a else 0
    shapes: dict[str, Sequence[int]] = dict.fromkeys(("base", "trained"), (outputs, *inputs))
    if projection == EMBEDDING:
        shapes |= {"embedding_a": [rank, outputs], "embedding_b": [*inputs, rank]}
        shapes["magnitude"] = inputs
    else:
        shapes |= {"a": [rank, *inputs], "b": [outputs, rank, *ones]}
        shapes["magnitude"] = [1, outputs, *ones] if ones else [outputs]
    if projection in (EMBEDDING, HEAD):
        shapes["tokens"] = [len(edit.token_indices), *inputs]
    if module.bias is not None:
        shapes |= dict.fromkeys(("bias", "b_bias"), (outputs,))
    return shapes


def _check_shapes(edit: Edit, shapes: dict[str, Sequence[int]]) -> None:
    for role, tensor in edit.tensors.items():
        where = f"the tensor {tensor.name} in {tensor.path}"
        if role not in shapes:
            kind = "bias" if role.endswith("bias") else "such weight"
            raise MbuildError(f"{where} cannot be merged, since the base's module has no {kind}")
        if tensor.dtype not in FLOATS:
            raise MbuildError(f"{where} is {tensor.dtype}, and must be one of {', '.join(FLOATS)}")
        if tensor.shape != tuple(shapes[role]):
            raise MbuildError(
                f"{where} has the shape {list(tensor.shape)}, where the base calls for "
                f"{list(shapes[role])}. Was the adapter trained on another model?"
            )
