"""How much a pair has still to download."""

import re
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from .. import presets
from ..models import memory

LEAST_BYTES = 50e6  # that are worth a notice


def notice(names: Sequence[str]) -> str | None:
    """`names` end with the target's."""
    sizes = {name: _missing_bytes(name, names[-1]) for name in names}
    if not (missing := {name: size for name, size in sizes.items() if size >= LEAST_BYTES}):
        return None
    gigabytes = sum(missing.values()) / 1e9
    return f"downloading about {gigabytes:.{int(gigabytes < 10)}f} GB: {' and '.join(missing)}"


def _missing_bytes(name: str, target: str) -> int:
    if name == presets.NO_DRAFTER or Path(presets.draft_path(name)).exists():
        return 0
    try:
        config = try_to_load_from_cache(name, "config.json")
    except ValueError:  # it is no hub name either, which loading will say
        return 0
    cached = Path(config).parent.iterdir() if isinstance(config, str) else ()
    files = [file for file in cached if file.suffix in (".safetensors", ".bin") and file.exists()]
    shards = (int(found[1]) for file in files if (found := re.search(r"-of-(\d+)", file.name)))
    if len(files) >= max(shards, default=1) or (size := memory.measure(name, name != target, target)) is None:
        return 0
    return size.stored_bytes - sum(file.stat().st_size for file in files)
