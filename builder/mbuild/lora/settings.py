"""Reads an adapter's config: PEFT's adapter_config.json, or mistral-finetune's params.json."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from mbuild.checkpoints.fields import Fields
from mbuild.utils.progress import note

_MISTRALS_SCALING = 2.0  # the default of both mistral-finetune and mistral-inference
_MERGE_WITH_PEFT = "Merge it with peft's merge_and_unload, and compile the result"
_UNMERGEABLE = {
    "alora_invocation_tokens": "aLoRA acts only after those tokens, so it cannot be merged",
    "arrow_config": "Arrow routes each token among several adapters, so it cannot be merged",
    "layer_replication": f"mbuild does not repeat the base's layers. {_MERGE_WITH_PEFT}",
    "use_qalora": "QA-LoRA pools a layer's inputs, which mbuild does not implement",
    "use_bdlora": f"mbuild does not implement BD-LoRA. {_MERGE_WITH_PEFT}",
    "kasa_config": f"KaSA changes the base's weights. {_MERGE_WITH_PEFT}",
    "monteclora_config": f"mbuild does not implement MonteCLoRA. {_MERGE_WITH_PEFT}",
    "velora_config": f"mbuild does not implement VeLoRA. {_MERGE_WITH_PEFT}",
    "target_parameters": f"mbuild merges only target_modules. {_MERGE_WITH_PEFT}",
}
_INITIALIZATIONS_THAT_KEEP_THE_BASE = (
    "true",
    "false",
    "gaussian",
    "eva",
    "orthogonal",
    "mica",
    "nora",
)
# These keys matter only in training, or say what the stored tensors show.
_NOT_NEEDED = re.compile(
    r"auto_mapping|bias|exclude_modules|fan_in_fan_out|inference_mode|layers_pattern|lora_bias"
    r"|lora_dropout|megatron_(config|core)|peft_version|qalora_group_size|task_type|use_cache"
    r"|use_gradient_checkpointing|(astra|corda|eva|loftq|lora_ga|runtime)_config"
)
_HUB_CACHE_PATH = re.compile(r".*/models--(.+?)--(.+?)/snapshots/([0-9a-f]{40})/?")

_Patterns = Mapping[re.Pattern[str], float]
_Default = TypeVar("_Default")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A module's `name` here is the one in the adapter's keys, without `base_model.model.`."""

    rank: int | None = None
    """The rank of every module that no pattern matches, or None if the config states none."""
    alpha: float
    rank_exponent: float = 0
    """The update's scale is alpha / rank ** rank_exponent."""
    rank_pattern: _Patterns = field(default_factory=dict)
    alpha_pattern: _Patterns = field(default_factory=dict)
    dora: bool = False
    target_modules: tuple[str, ...] = ()
    """The targets, if they are a list of names and not a regular expression."""
    layers_to_transform: tuple[int, ...] = ()
    modules_to_save: tuple[str, ...] = ()
    ties_head: bool = False
    """Whether peft gives a tied head the embedding's adapter, even if the head is no target."""
    token_indices: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The rows that were trained in full, by the end of their module's name."""
    base_layers: int | None = None
    base: str | None = None
    base_revision: str | None = None

    def rank_of(self, name: str) -> float | None:
        return _first_match(self.rank_pattern, name, self.rank)

    def scale_of(self, name: str, rank: int) -> float:
        return _first_match(self.alpha_pattern, name, self.alpha) / math.pow(
            rank, self.rank_exponent
        )

    def key_that_excludes(self, name: str) -> str | None:
        """Returns the key by which peft would leave this module without LoRA, if there is one."""
        if not self.target_modules or name in self.target_modules:
            return None
        # Only the last part is compared, since the rest differs among versions of transformers.
        leaves = {target.rpartition(".")[2] for target in self.target_modules}
        if name.rpartition(".")[2] not in leaves | ({"lm_head"} if self.ties_head else set()):
            return "target_modules"
        layer = re.search(r"\.(\d+)\.", name)
        if layer and self.layers_to_transform and int(layer[1]) not in self.layers_to_transform:
            return "layers_to_transform"
        return None

    def saves_a_copy_of(self, name: str) -> bool:
        return any(name.endswith(saved) for saved in self.modules_to_save)


def _first_match(patterns: _Patterns, name: str, default: _Default) -> float | _Default:
    return next((value for pattern, value in patterns.items() if pattern.match(name)), default)


def read_peft_settings(path: Path) -> Settings:
    fields = Fields.read(path)
    fields.choice("peft_type", "LORA")
    for key, reason in _UNMERGEABLE.items():
        if fields.get(key):
            fields.fail(key, f"is set: {reason}")
    initialization = fields.get("init_lora_weights", True)
    if str(initialization).lower() not in _INITIALIZATIONS_THAT_KEEP_THE_BASE:
        fields.fail(
            "init_lora_weights",
            f"is {json.dumps(initialization)}, and mbuild merges only adapters whose "
            f"initialization is known to leave the base's weights unchanged. {_MERGE_WITH_PEFT}",
        )
    base, revision = (str(fields.get(key, "")) for key in ("base_model_name_or_path", "revision"))
    if (cached := _HUB_CACHE_PATH.fullmatch(base)) and not Path(base).is_dir():
        base, revision = f"{cached[1]}/{cached[2]}", cached[3]
    targets = fields.get("target_modules")
    settings = Settings(
        rank=fields.count("r", 8),
        alpha=fields.number("lora_alpha", 8, zero=True),
        rank_exponent=0.5 if fields.flag("use_rslora") else 1,
        rank_pattern=_patterns(fields, "rank_pattern"),
        alpha_pattern=_patterns(fields, "alpha_pattern"),
        dora=fields.flag("use_dora"),
        target_modules=tuple(map(str, targets)) if isinstance(targets, list) else (),
        layers_to_transform=_indices(fields, "layers_to_transform"),
        modules_to_save=tuple(map(str, fields.items("modules_to_save"))),
        ties_head=fields.flag("ensure_weight_tying"),
        token_indices=_token_indices(fields),
        base=base or None,
        base_revision=revision or None,
    )
    known = {*_UNMERGEABLE, "use_rslora", "use_dora"}
    for key in fields.keys():  # noqa: SIM118
        if _NOT_NEEDED.fullmatch(key):
            fields.ignore(key)
        elif key.startswith("use_") and key not in known and fields.get(key):
            fields.fail(key, f"turns on a variant that mbuild does not know. {_MERGE_WITH_PEFT}")
    fields.finish(strict=False)
    return settings


def _patterns(fields: Fields, key: str) -> _Patterns:
    patterns = {}
    if block := fields.block(key):
        for text in block.keys():  # noqa: SIM118
            try:
                patterns[re.compile(rf"(.*\.)?({text})$")] = block.number(text, zero=True)
            except re.error as error:
                fields.fail(key, f"holds a bad pattern, {text}: {error}")
    return patterns


def _indices(fields: Fields, key: str) -> tuple[int, ...]:
    return tuple(fields.as_count(key, index, minimum=0) for index in fields.items(key))


def _token_indices(fields: Fields) -> dict[str, tuple[int, ...]]:
    key = "trainable_token_indices"
    if isinstance(fields.get(key), dict) and (block := fields.block(key)):
        return {name: _indices(block, name) for name in block.keys()}  # noqa: SIM118
    return {"embed_tokens": indices} if (indices := _indices(fields, key)) else {}


def read_mistral_settings(path: Path) -> Settings:
    """The rest of params.json repeats a part of the base's, so only the depth is checked."""
    fields = Fields.read(path) if path.is_file() else Fields({}, path)
    layers = fields.count("n_layers") if fields.states("n_layers") else None
    block = fields.block("lora") or Fields({}, path)
    if not block.states("scaling"):
        note(
            f"the adapter has no lora.scaling in a {path.name}, so it is merged with "
            f"mistral-finetune's default of {_MISTRALS_SCALING:g}"
        )
    settings = Settings(
        rank=block.count("rank") if block.states("rank") else None,
        alpha=block.number("scaling", _MISTRALS_SCALING),
        base_layers=layers,
    )
    block.ignore("enable", "dropout")
    block.finish(strict=False)
    return settings
