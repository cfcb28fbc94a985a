"""Judges the keys of a config that mbuild does not read.

transformers and vLLM ignore a key that they do not know, and fine-tuning tools leave many. So such
a key is refused only if it turns on maths that mbuild lacks, or was meant for a key that is absent.
"""

import difflib
import re
from collections.abc import Iterable

_OTHER_MATHS = re.compile(
    r"rope|rotary|alibi|softcap|logits?_scal|multiplier|scale_(emb|depth)|_scalar$|clip_qkv|sink"
    r"|qk_(layer_?)?norm|(^|_)bias(es)?$|num_\w*experts$|^moe$|^lora$|lora_rank$|layer_types"
    r"|attention_chunk|parallel_(attn|residual|block)|bidirection|quantiz\w+_config|^multimodal$",
    re.IGNORECASE,
)
_HARMLESS = re.compile(r"dropout|pdrop|_token_id$|^(use_|_?)flash|^use_(fused|liger)|_path$")
# Other families' names for the settings that no tensor's shape would show to be wrong.
_SYNONYMS = {
    "rms_norm_eps": "eps",
    "hidden_act": "(^|_)act(_fn)?$|activation(_fn|_function)?$",
    "sliding_window": "window(_size)?$",
    "rope_theta": "theta",
}
_MIN_SIMILARITY = 0.88


def names_other_maths(key: str) -> bool:
    return bool(_OTHER_MATHS.search(key)) and not key.startswith("_") and not _HARMLESS.search(key)


def misspelling_of(key: str, known: Iterable[str]) -> str | None:
    """Returns the known key that differs from this one only by case, punctuation or a typo."""
    by_letters = {_letters(name): name for name in known}
    if _letters(key) in by_letters:
        return by_letters[_letters(key)]
    close = difflib.get_close_matches(_letters(key), by_letters, 1, _MIN_SIMILARITY)
    return by_letters[close[0]] if close and not _HARMLESS.search(key) else None


def synonym_of(key: str, known: Iterable[str]) -> str | None:
    names = (name for name in known if name in _SYNONYMS)
    return next((name for name in names if re.search(_SYNONYMS[name], key, re.IGNORECASE)), None)


def _letters(key: str) -> str:
    return re.sub(r"[\W_]", "", key).lower()
