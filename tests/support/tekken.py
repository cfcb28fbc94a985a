"""Small Tekken files of each version, made from the v3 file that mistral-common ships."""

import json
from functools import cache
from importlib.resources import files

from mistral_common.tokens.tokenizers.tekken import Tekkenizer

VERSIONS = ["v3", "v7", "v11", "v13", "v15"]
TEKKEN_VOCABULARY = 2048
EOS, TOOL_CALLS, THINK, END_THINK = 2, 9, 34, 35
_LATER_CONTROLS = {
    "v7": [],
    "v11": ["[ARGS]", "[CALL_ID]"],
    "v13": ["[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"],
    "v15": ["[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", "[MODEL_SETTINGS]", "[/MODEL_SETTINGS]"],
}
EFFORT = {"type": "enum", "accepts_none": True, "default": "none", "values": ["none", "high"]}


@cache
def _published():
    return json.loads((files("mistral_common") / "data/tekken_240911.json").read_bytes())


def write_tekken(folder, version, vocabulary=TEKKEN_VOCABULARY, image=None, **settings):
    content = dict(_published())
    content["config"] = content["config"] | {"version": version, "default_vocab_size": vocabulary}
    content["vocab"] = content["vocab"][: vocabulary - 1000]
    if version != "v3":
        names = [str(token["token_str"]) for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
        names += [f"<SPECIAL_{rank}>" for rank in range(len(names), 32)] + _LATER_CONTROLS[version]
        content["special_tokens"] = [
            {"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)
        ]
    if version == "v15":
        content["model_settings_builder"] = {"reasoning_effort": EFFORT} | settings
    if image:
        content.pop("multimodal", None)
        content["image"] = image
    (folder / "tekken.json").write_text(json.dumps(content))
    return folder / "tekken.json"


def byte_token(character):
    return 1000 + ord(character)
