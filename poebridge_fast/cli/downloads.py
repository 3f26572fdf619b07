"""How much a known pair has still to download."""

from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from ..presets import WEIGHT_BYTES


def notice(names: Iterable[str]) -> str | None:
    missing = {name: size for name in names if (size := _missing_bytes(name))}
    if not missing:
        return None
    gigabytes = sum(missing.values()) / 1e9
    return f"downloading about {gigabytes:.{int(gigabytes < 10)}f} GB: {' and '.join(missing)}"


def _missing_bytes(name: str) -> float:
    if name not in WEIGHT_BYTES or Path(name).is_dir():
        return 0
    config = try_to_load_from_cache(name, "config.json")
    files = Path(config).parent.glob("*.safetensors") if isinstance(config, str) else ()
    missing = WEIGHT_BYTES[name] - sum(file.stat().st_size for file in files if file.exists())
    return missing if missing > 0.02 * WEIGHT_BYTES[name] else 0  # the sizes are rounded
