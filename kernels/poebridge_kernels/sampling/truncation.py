"""Top-k, top-p and min-p as one threshold per row, found without sorting.

Each of them keeps the logits at or above some value. A row's own program finds that value if few tiles can
hold it (`search`). A flat row's top-p is left to the whole GPU (`spread`).
"""

import triton
import triton.language as tl

from ..layout import Setting
from . import search, spread
from .rows import Row, sharpness
from .search import LOWEST
from .spread import SEARCH_STEPS, Workspace

TOP_K = tl.constexpr(Setting.TOP_K.value)
TOP_P = tl.constexpr(Setting.TOP_P.value)
MIN_P = tl.constexpr(Setting.MIN_P.value)


@triton.jit
def truncate(
    row: Row,
    tile_max: tl.tensor,
    masses: tl.tensor,
    row_max: tl.tensor,
    sum_exp: tl.tensor,
    temperature: tl.tensor,
    settings_ptr: tl.tensor,
    work: Workspace,
    MIXED: tl.constexpr,
    TILE: tl.constexpr,
    GATHER: tl.constexpr,
) -> tl.tuple:
    """Return the row's threshold and each tile's kept mass. For a row that becomes a job, both are void."""
    TILES: tl.constexpr = tile_max.shape[0]
    top_k = tl.load(settings_ptr + TOP_K)
    top_p = tl.load(settings_ptr + TOP_P)
    min_p = tl.load(settings_ptr + MIN_P)
    scale = sharpness(temperature)
    min_p_threshold = tl.maximum(row_max + temperature * tl.log(min_p), LOWEST)

    threshold = min_p_threshold
    if top_k > 0:
        threshold = search.top_k_bound(tile_max, masses, row_max, scale, top_k, TILE)
    elif top_p < 1:
        negligible = tl.maximum(row_max - 40 * temperature, LOWEST)  # under 1e-10 of the mass lies below
        threshold = search.lower_bound(
            tile_max, masses, row_max, scale, negligible, top_p * sum_exp, TILE, False
        )

    live = search.list_live(tile_max, threshold, work.lists + tl.program_id(0).to(tl.int64) * (2 * TILES))
    if top_k > 0:
        threshold = search.bisect(row, live, row_max, scale, threshold, top_k, MIXED, TILE, GATHER, True)
        if top_p < 1:
            sum_exp = tl.sum(
                search.kept_masses(row, live, tile_max, row_max, scale, threshold, MIXED, TILE, GATHER)
            )

    goal = top_p * sum_exp
    if live.number > SEARCH_STEPS * GATHER:
        high = tl.where(top_p < 1, row_max, threshold)
        spread.queue(work, row, live, row_max, scale, threshold, high, goal, min_p_threshold, MIXED)
    else:
        if top_p < 1:
            threshold = search.bisect(row, live, row_max, scale, threshold, goal, MIXED, TILE, GATHER, False)
        threshold = tl.maximum(threshold, min_p_threshold)
        masses = search.kept_masses(row, live, tile_max, row_max, scale, threshold, MIXED, TILE, GATHER)
    return threshold, masses
