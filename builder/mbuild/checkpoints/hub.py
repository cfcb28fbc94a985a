"""Asks the Hugging Face hub for a model's files and commits. This module imports no torch."""

import re
from pathlib import Path

from mbuild.config.build import ADAPTER_FILES, CHECKPOINT_CONFIGS
from mbuild.config.gguf import refuse_gguf
from mbuild.utils.progress import library_bars_only_on_a_terminal
from mbuild_runtime.errors import MbuildError

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_COMMIT_TIMEOUT_SECONDS = 3


class HubError(MbuildError):
    def __init__(self, model: str, revision: str | None, error: Exception) -> None:
        self.model, self.revision, self.cause = model, revision, " ".join(str(error).split())
        what = f"its revision {revision}" if revision else "it"
        super().__init__(
            f"{model} is not a folder here, and the hub did not supply {what}: {self.cause}"
        )


def is_hub_name(model: str) -> bool:
    """A name whose first part is a folder here is a path, even if the rest of it is mistyped."""
    return bool(_HUB_NAME.fullmatch(model)) and not Path(model).parent.is_dir()


def split_adapter_name(name: str) -> tuple[str, str | None]:
    """Returns an adapter's absolute folder or its hub name, and the REV of `owner/name@REV`."""
    path, (model, _, revision) = Path(name).expanduser(), name.partition("@")
    if name and path.is_dir():
        return str(path.resolve()), None
    if path.is_file() and path.name in ADAPTER_FILES:
        return str(path.parent.resolve()), None
    refuse_gguf(name, is_adapter=True)
    if path.is_file():
        raise MbuildError(
            f"{name} is a file, and mbuild reads an adapter only from {', '.join(ADAPTER_FILES)}"
        )
    if not is_hub_name(model):
        raise MbuildError(
            f"there is no adapter at {name}, and it is not a hub name like owner/model"
        )
    return model, revision or None


def current_commit(model: str, revision: str | None) -> str:
    """Returns the commit that a branch or a tag points to now."""
    if revision and _COMMIT.fullmatch(revision):
        return revision
    from huggingface_hub import model_info

    try:
        return str(model_info(model, revision=revision, timeout=_COMMIT_TIMEOUT_SECONDS).sha)
    except Exception as error:  # its HTTP client's errors share no base class with its own
        raise HubError(model, revision, error) from None


def is_downloaded(model: str, revision: str | None) -> bool:
    """Returns whether the hub's cache on this machine has the model's config."""
    from huggingface_hub import try_to_load_from_cache

    names = (*CHECKPOINT_CONFIGS, *ADAPTER_FILES)
    found = (try_to_load_from_cache(model, name, revision=revision) for name in names)
    return any(isinstance(path, str) for path in found)


def download(model: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        with library_bars_only_on_a_terminal():
            return Path(snapshot_download(model, revision=revision, allow_patterns=patterns))
    except Exception as error:
        raise HubError(model, revision, error) from None


def list_files(model: str, revision: str | None) -> list[str]:
    from huggingface_hub import list_repo_files

    try:
        return list_repo_files(model, revision=revision)
    except Exception as error:
        raise HubError(model, revision, error) from None
