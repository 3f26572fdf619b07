"""How many sequences run at a time, and how long each may be: no more than memory can hold at once."""

import bisect
from collections import Counter
from typing import Any, NamedTuple

import torch

from .. import devices, presets
from ..answering.loaded_pair import LoadedPair
from ..config import Options
from ..engine import auto_window, buckets
from ..host.batcher import later_slots
from ..models.formats import PLAIN
from ..models.layers import device_of

MOST_SLOTS = 8  # by default
WANTED_CONTEXT = 16384  # by default it has fewer slots, rather than less than this
UNKNOWN_CONTEXT = 32768  # for a target that names no limit
CACHE_SHARE = 0.8  # of the memory that the weights and a round leave


class Capacity(NamedTuple):
    slots: int
    context: int  # tokens of a prompt and its answer


def choose(
    pair: LoadedPair, options: Options, positions: int | None, slots: int | None, context: int | None
) -> Capacity:
    """Fill in what the flags leave open. `positions` is the target's own limit."""
    if context is not None and positions is not None and context > positions:
        raise ValueError(f"--max-context {context} passes the target's {positions} positions")
    tokens, longest = cached_tokens(pair), context or positions or UNKNOWN_CONTEXT

    window = (
        max(auto_window.SIZES) if isinstance(options.verify_window_size, str) else options.verify_window_size
    )
    rows = max(
        PLAIN.free_rows, options.tree_rows or options.n_parallel_samples * window
    )  # that a round writes

    def cached(length: int) -> int:
        """The positions in a slot for such texts. A GPU rounds them up."""
        return buckets.kv_length(length + rows + 1) if pair.model.device.type == "cuda" else length

    slots = slots or min(max(1, tokens // cached(context or min(longest, WANTED_CONTEXT))), MOST_SLOTS)
    share = tokens // slots
    if context is None and pair.draft is not None:  # another mixture weight brings a second engine
        share = min(share, int(tokens / CACHE_SHARE) // (slots + later_slots(slots)))
    fitting = bisect.bisect(range(1, longest + 1), share, key=cached)
    if fitting < (context or min(longest, 256)):
        raise ValueError(
            f"the free memory holds caches for {tokens} tokens, which is too few: "
            "lower --batch-size or --max-context, or use --quantize"
        )
    return Capacity(slots, fitting)


def cached_tokens(pair: LoadedPair) -> int:
    """How many tokens' keys and values fit, over all slots."""
    needs, weights = Counter[torch.device](), Counter[torch.device]()
    for model in (pair.model, *([] if pair.draft is None else [pair.draft.model])):
        needs[device_of(model)] += _bytes_a_token(model)
        weights[device_of(model)] += sum(p.nbytes for p in model.parameters())
    return min(int(_room(device, weights[device]) / max(need, 1)) for device, need in needs.items())


def _room(device: torch.device, weights: int) -> float:
    if device.type == "cpu":  # weights that are mapped from their file count as available
        memory = devices.host_memory()
        free: float = min(memory.available, memory.total - weights)
    else:
        free = devices.room(device)
    return CACHE_SHARE * max(free - presets.WORKING_BYTES, free / 2)


def _bytes_a_token(model: Any) -> int:
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 0)
    size = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 0) // max(heads, 1)
    width = (getattr(config, "num_key_value_heads", None) or heads) * size
    states = getattr(config, "hidden_size", 0)  # EAGLE-3 keeps one for each token
    return (2 * getattr(config, "num_hidden_layers", 0) * width + states) * model.dtype.itemsize
