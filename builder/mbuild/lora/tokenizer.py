"""Chooses between the base's tokenizer and chat template, and those saved with an adapter."""

from pathlib import Path

from mbuild.checkpoints.chat_template import find_template, named_tokens
from mbuild.checkpoints.tokenizer import is_mistrals_template
from mbuild.utils.progress import note
from mbuild_runtime.tokenizer.choose import HUGGING_FACE, SENTENCEPIECE, TEKKEN
from mbuild_runtime.utils.json_file import read_json_object


def choose_tokenizer(base: Path, adapter: Path, chosen: Path | None) -> tuple[Path, Path | None]:
    """Returns the folder of the tokenizer, and any chat template that overrides its format.

    Trainers save a copy of the base's tokenizer, without Mistral's own file. So the base's is
    used unless the fine-tune changed it. `chosen` is the user's template, which wins.
    """
    has_own = any((adapter / name).is_file() for name in (TEKKEN, HUGGING_FACE))
    has_own = has_own or any(adapter.glob(f"{SENTENCEPIECE}*"))
    folder = adapter if has_own and not _is_a_copy(adapter, base) else base
    if folder == adapter:
        note("using the tokenizer that was saved with the adapter")
    if chosen:
        return folder, chosen

    original, saved = find_template(base), find_template(adapter)
    if saved and original:
        changed = saved.source.strip() != original.source.strip()
    else:
        changed = saved is not None and not is_mistrals_template(saved.source)
    if saved and changed:
        note("using the chat template that was saved with the adapter")
        return folder, saved.path
    available = saved or original
    if available and not find_template(folder) and not is_mistrals_template(available.source):
        return folder, available.path
    return folder, None


def _is_a_copy(adapter: Path, base: Path) -> bool:
    if not all((folder / HUGGING_FACE).is_file() for folder in (adapter, base)):
        saved = [*adapter.glob(TEKKEN), *adapter.glob(f"{SENTENCEPIECE}.v*")]
        originals = [*base.glob(TEKKEN), *base.glob(f"{SENTENCEPIECE}*")]
        return any(one.read_bytes() == other.read_bytes() for one in saved for other in originals)
    ours, theirs = named_tokens(adapter), named_tokens(base)
    same_ends = all(ours[k] == theirs.get(k) for k in ours.keys() & {"bos_token", "eos_token"})
    return same_ends and _tokens(adapter) == _tokens(base)


def _tokens(folder: Path) -> object:
    """Leaves out the padding and truncation settings, which training changes."""
    match read_json_object(folder / HUGGING_FACE):
        case {"model": {"vocab": vocabulary}, "added_tokens": list(added)}:
            return vocabulary, [(token.get("id"), token.get("content")) for token in added]
    return folder
