"""How many sequences run at a time, and how long each may be: no more than memory can hold at once."""

import bisect
from typing import NamedTuple

from ..answering.loaded_pair import LoadedPair
from ..config import Options
from ..engine import auto_window, buckets
from ..host.batcher import later_slots
from ..models import memory
from ..models.weights.formats import PLAIN

MOST_SLOTS = 8  # by default
WANTED_CONTEXT = 16384  # by default it has fewer slots, rather than less than this
UNKNOWN_CONTEXT = 32768  # for a target that names no limit
CACHE_SHARE = 0.8  # for the first engine, of the memory that the weights and a round leave


class Capacity(NamedTuple):
    slots: int
    context: int  # tokens of a prompt and its answer


def choose(
    pair: LoadedPair, options: Options, positions: int | None, slots: int | None, context: int | None
) -> Capacity:
    """Fill in what the flags leave open. `positions` is the target's own limit."""
    if context is not None and positions is not None and context > positions:
        raise ValueError(f"--max-context {context} passes the target's {positions} positions")
    longest = context or positions or UNKNOWN_CONTEXT
    window = (
        max(auto_window.SIZES) if isinstance(options.verify_window_size, str) else options.verify_window_size
    )
    rows = max(
        PLAIN.free_rows, options.tree_rows or options.n_parallel_samples * window
    )  # that a round writes

    def cached(length: int) -> int:
        """The positions in a slot for such texts. A GPU rounds them up."""
        return buckets.kv_length(length + rows + 1) if pair.model.device.type == "cuda" else length

    budget = memory.CacheBudget(
        pair.model, pair.draft, memory.Rounds(cached(longest + rows), rows, window + 1)
    )
    wanted = cached(context or min(longest, WANTED_CONTEXT))
    holding = (n for n in range(1, MOST_SLOTS + 1) if n * wanted <= budget.tokens([n], CACHE_SHARE))
    slots = slots or max(holding, default=1)
    tokens = budget.tokens([slots], CACHE_SHARE)
    share = tokens // slots
    if context is None and pair.draft.is_model:  # another mixture weight brings a second engine
        engines = [slots, later_slots(slots)]
        share = min(share, budget.tokens(engines) // sum(engines))
    fitting = bisect.bisect(range(1, longest + 1), share, key=cached)
    if fitting < (context or min(longest, 256)):
        raise ValueError(
            f"the free memory holds caches for {tokens} tokens, which is too few: "
            "lower --batch-size or --max-context, or use --quantize"
        )
    return Capacity(slots, fitting)
