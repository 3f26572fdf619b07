"""The drafters that a target gets unasked. One that was quantised or adapted gets its original's."""

import re
from collections.abc import Iterator

from ... import presets
from ..checkpoints.checkpoint import Checkpoint
from .mtp_network import head_of

# What quantisers add to a model's name, once each run of other characters has become a hyphen.
_MARKS = (
    r"awq|gptq|gguf|ud|i1|qat|dynamic|block|quantized|(int|fp|bf|f|w)\d+(a\d+|g\d+)?|\d+bit"
    r"|i?q\d\w*|[01klms]|x[sl]|nl|xx[sl]|\d{5}|of"  # the parts of a GGUF's type, and a split file's numbers
)


def offered_for(target_name: str) -> Iterator[str]:
    """The best first. The target's own name stands for its own head."""
    if target_name in presets.KNOWN_DRAFTERS:
        yield presets.KNOWN_DRAFTERS[target_name]
    if target_name in presets.DEFAULT_CONFIGS:  # these have no head, and need no network
        return
    try:
        checkpoint = Checkpoint(presets.target_path(target_name))
        original, has_head = original_of(checkpoint), head_of(checkpoint) is not None
    except ValueError:  # loading the target will name the cause
        return
    if original is not None and _can_be_had(presets.KNOWN_DRAFTERS[original]):
        yield presets.KNOWN_DRAFTERS[original]
    if has_head:
        yield target_name


def original_of(checkpoint: Checkpoint) -> str | None:
    """The known target that it was made from, going by its names."""
    if checkpoint.is_stock and not checkpoint.is_quantized:
        return None
    names = [_plain(each) for each in checkpoint.files.origins]
    for known in presets.KNOWN_DRAFTERS:
        owner, _, model = known.lower().rpartition("/")
        pattern = rf"({re.escape(owner)}-|meta-)?{re.escape(_plain(model))}(-({_MARKS}))*"
        if owner and any(re.fullmatch(pattern, name) for name in names):
            return known
    return None


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "-", re.split(r"[/\\]", name.rstrip("/\\"))[-1].lower())


def _can_be_had(name: str) -> bool:
    """Whoever has a local file may have no network."""
    try:
        return bool(Checkpoint(name))
    except ValueError:
        return False
