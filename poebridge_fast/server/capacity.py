"""How many sequences run at a time, and how long each may be.

If memory holds a whole context for every slot, each gets one. Otherwise the slots share a pool, and one text
may take nearly all of it.
"""

from typing import NamedTuple

from ..answering.loaded_pair import LoadedPair
from ..config import Options
from ..engine import auto_window, buckets
from ..host.batcher import Sizes, later_slots
from ..models import memory
from ..models.weights.formats import PLAIN

MOST_SLOTS = 8  # by default
WANTED_CONTEXT = 16384  # by default it has fewer slots, rather than let their own needs cut the context below
LEAST_SHARE = 0.5  # or, where even one slot has less, below this share of what that has
DRAFTER_ROWS = 32  # an allowance for a block that a drafter writes past a text
UNKNOWN_CONTEXT = 32768  # for a target that names no limit
CACHE_SHARE = 0.8  # for the first engine, of the memory that the weights and a round leave


class Capacity(NamedTuple):
    slots: int
    context: int  # tokens of a prompt and its answer
    pool: int | None = None  # tokens that the slots share

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.slots, self.context, temperature=1, pool=self.pool)

    @property
    def other_context(self) -> int:
        """For a request with the other kind of mixture weight, which runs on a second, smaller engine."""
        return min(self.context, self.sizes.later.pool or self.context)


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

    cached = buckets.kv_length(longest + rows + 1) if pair.model.device.type == "cuda" else longest
    budget = memory.CacheBudget(pair.model, pair.draft, memory.Rounds(cached + rows, rows, window + 1))

    def tokens(slots: int) -> int:
        """In the first engine's caches. They leave room for a second, unless --max-context needs it."""
        alone, engines = budget.tokens([slots], CACHE_SHARE), [slots, later_slots(slots)]
        if not pair.draft.is_model:
            return alone
        share = budget.tokens(engines) * slots // sum(engines)
        return min(alone, max(share, (context or 0) + slots * margin))

    margin = rows + 1 + DRAFTER_ROWS
    wanted = context or min(longest, WANTED_CONTEXT, LEAST_SHARE * tokens(1))
    slots = slots or max((n for n in range(1, MOST_SLOTS + 1) if tokens(n) - n * margin >= wanted), default=1)
    if slots * cached <= tokens(slots):
        return Capacity(slots, longest)
    if (pool := tokens(slots) - slots * margin) < (context or min(longest, 256)):
        raise ValueError(
            f"the free memory holds caches for {max(pool, 0)} tokens, which is too few: "
            "lower --batch-size or --max-context, or use --quantize"
        )
    return Capacity(slots, min(longest, pool), pool)
