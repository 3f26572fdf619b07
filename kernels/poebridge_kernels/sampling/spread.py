"""Top-p's search for flat rows, spread over the whole GPU, in five passes at most.

A row with many live tiles becomes a `Job`: a bracket of floats that holds its threshold. Each pass is one
launch, in which the programs share out the jobs' tiles and add mass to each job's bins. A job's last program
to finish then narrows the bracket to one bin.

    pass 1       16 bins of equal width, summed in registers: every logit counts here
    passes 2-4   2,048 bins of equally many floats, summed by atomics; 33 bits settle any float32
    pass 5       each tile's kept mass

Bins hold integers, so the order of the atomics cannot change a result. Pass 1's sums round with the number
of parts, so other rows of the launch can move a token that lies within rounding of the cut.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..launch import OPTIONS
from . import search
from .rows import Row, Tiling, mass
from .search import LiveTiles, float_at, rank_of

PROGRAMS = 528  # four for each SM of an H100
WARPS = 8
SEARCH_STEPS = tl.constexpr(2)  # a row whose live tiles take more steps than this becomes a job
COARSE_BINS, BINS, FINE_PASSES = tl.constexpr(16), tl.constexpr(2048), 3
RUN = tl.constexpr(64)  # bins
UNIT = tl.constexpr(2.0**38)  # the mass of a row's best token; 2^24 of them still fit an int64


class Job(NamedTuple):
    """One row's search, stored as int64 in this order. A float is stored as its rank."""

    low: tl.tensor  # the bracket's lowest float
    span: tl.tensor  # how many floats follow it; 0 once it is the threshold
    goal: tl.tensor  # the mass to keep within the bracket
    arrived: tl.tensor  # programs that are through with this pass
    owner: tl.tensor  # the program that queued it
    address: tl.tensor
    d_address: tl.tensor
    weight: tl.tensor
    live: tl.tensor  # how many tiles
    row_max: tl.tensor
    scale: tl.tensor
    floor: tl.tensor  # min-p's threshold
    grain: tl.tensor  # the row's distinct logits lie at least this many floats apart


FIELDS = tl.constexpr(len(Job._fields))
LOW, SPAN, GOAL, ARRIVED = (tl.constexpr(i) for i in range(4))
HEADER = tl.constexpr(16)  # a job's bins follow its fields, at this aligned place


class Workspace(NamedTuple):
    """What the searches of one launch write: tensors on the host, and pointers in a kernel."""

    lists: tl.tensor  # int32 [rows, 2, TILES]: each row's live tiles, and their kept masses
    jobs: tl.tensor  # int64 [rows, HEADER + BINS]
    count: tl.tensor  # int32 [1]: the jobs so far


def has_jobs(tiles: Tiling, truncates: bool) -> bool:
    return truncates and tiles.tiles > SEARCH_STEPS.value * search.gather(tiles)


def workspace(tile_stats: torch.Tensor, tiles: Tiling, truncates: bool) -> Workspace:
    count = tile_stats.numel() // (2 * tiles.tiles)
    lists = tile_stats.new_empty(tile_stats.shape if truncates else 1, dtype=torch.int32)
    if not has_jobs(tiles, truncates):
        return Workspace(lists, lists.new_empty(1, dtype=torch.int64), lists.new_empty(1))
    return Workspace(
        lists, lists.new_empty(count, HEADER.value + BINS.value, dtype=torch.int64), lists.new_zeros(1)
    )


@triton.jit
def _job_at(work: Workspace, index: tl.tensor) -> tl.tensor:
    return work.jobs + index.to(tl.int64) * (HEADER + BINS)


@triton.jit
def _load_job(ptr: tl.tensor) -> Job:
    fields: tl.tuple = ()
    for i in tl.static_range(FIELDS):
        fields += (tl.load(ptr + i),)
    return Job(*fields)


@triton.jit
def _units(x: tl.tensor) -> tl.tensor:
    return (x * UNIT).to(tl.int64)


@triton.jit
def _threshold(job: Job) -> tl.tensor:
    return float_at(tl.maximum(job.low, job.floor))


@triton.jit
def queue(
    work: Workspace,
    row: Row,
    live: LiveTiles,
    row_max: tl.tensor,
    scale: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    goal: tl.tensor,
    floor: tl.tensor,
    MIXED: tl.constexpr,
) -> None:
    """Ask for the highest float in [low, high] with `goal` mass at or above it, but `floor` at least."""
    grain = 1 << max(0, 23 - row.ptr.dtype.element_ty.fp_mantissa_width)
    if MIXED:
        grain = tl.where(row.weight > 0, 1, grain)
    job = Job(
        low=rank_of(low),
        span=rank_of(high).to(tl.int64) - rank_of(low),
        goal=tl.maximum(_units(goal), 1),
        arrived=0,
        owner=tl.program_id(0),
        address=row.ptr.to(tl.int64),
        d_address=row.d_ptr.to(tl.int64),
        weight=rank_of(row.weight),
        live=live.number,
        row_max=rank_of(row_max),
        scale=rank_of(scale),
        floor=rank_of(floor),
        grain=grain,
    )
    ptr = _job_at(work, tl.atomic_add(work.count, 1, sem="relaxed"))
    for i in tl.static_range(FIELDS):
        tl.store(ptr + i, job[i])
    tl.store(ptr + HEADER + tl.arange(0, BINS), 0)


@triton.jit
def index_for(work: Workspace, resumes: tl.tensor) -> tl.tensor:
    """This program's row: its own number, or in the launch after the passes, that of a job or else -1."""
    index = tl.program_id(0).to(tl.int64)
    if resumes:
        is_job = index < tl.load(work.count)
        index = tl.full([], -1, tl.int64)
        if is_job:
            index = _load_job(_job_at(work, tl.program_id(0))).owner
    return index


@triton.jit
def finished(work: Workspace) -> tl.tuple:
    """The threshold and the drafter's weight of the job that this program resumes."""
    job = _load_job(_job_at(work, tl.program_id(0)))
    return _threshold(job), float_at(job.weight)


class Share(NamedTuple):
    """One program's part of a job: the steps over its live tiles from `first` on, `parts` apart."""

    ptr: tl.tensor
    job: Job
    row: Row
    live: LiveTiles
    first: tl.tensor
    parts: tl.tensor


@triton.jit
def _parts(jobs: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    """Into how many each job is cut, so that there is about one for each program."""
    return tl.minimum(tl.maximum(tl.num_programs(0) // tl.maximum(jobs, 1), 1), STEPS)


@triton.jit
def _share(
    work: Workspace,
    like: Row,
    item: tl.tensor,
    jobs: tl.tensor,
    ALIGNMENT: tl.constexpr,
    TILES: tl.constexpr,
    GATHER: tl.constexpr,
) -> Share:
    ptr = _job_at(work, item % jobs)
    job = _load_job(ptr)
    row = Row(
        tl.multiple_of(job.address.to(like.ptr.dtype), ALIGNMENT),
        tl.multiple_of(job.d_address.to(like.d_ptr.dtype), ALIGNMENT),
        float_at(job.weight),
        like.vocab,
        like.width,
    )
    live = LiveTiles(work.lists + job.owner * (2 * TILES), job.live.to(tl.int32), TILES)
    parts = tl.minimum(_parts(jobs, TILES // GATHER), tl.cdiv(live.number, GATHER))
    return Share(ptr, job, row, live, item // jobs, parts)


@triton.jit
def _is_last(share: Share) -> tl.tensor:
    """Whether all other parts are through. Their additions to the bins are then visible."""
    tl.debug_barrier()
    return tl.atomic_add(share.ptr + ARRIVED, 1, sem="acq_rel") == share.parts - 1


@triton.jit
def _narrow_to(share: Share, low: tl.tensor, high: tl.tensor, above: tl.tensor) -> None:
    """Make [low, high] the bracket, with the mass `above` it in the old one, and prepare the next pass."""
    tl.debug_barrier()  # every thread has read the bins
    tl.store(share.ptr + LOW, low)
    tl.store(share.ptr + SPAN, tl.where(high - low < share.job.grain, 0, high - low))
    tl.store(share.ptr + GOAL, share.job.goal - above)
    tl.store(share.ptr + ARRIVED, 0)
    tl.store(share.ptr + HEADER + tl.arange(0, BINS), 0)


@triton.jit
def _pivot(job: Job, index: tl.tensor) -> tl.tensor:
    """Where a coarse bin begins. In float64 the pivots ascend, and the width cannot overflow."""
    low, high = float_at(job.low).to(tl.float64), float_at(job.low + job.span).to(tl.float64)
    return (low + (high - low) * (index / COARSE_BINS)).to(tl.float32)


@triton.jit
def _coarse_pass(share: Share, MIXED: tl.constexpr, TILE: tl.constexpr, GATHER: tl.constexpr) -> None:
    """Bin j sums all the mass at or above pivot j."""
    job = share.job
    row_max, scale = float_at(job.row_max), float_at(job.scale)
    # A thread holds two runs of eight logits, so these sums need no other thread until the end.
    THREADS: tl.constexpr = GATHER * TILE // 16
    sums: tl.tuple = ()
    for _ in tl.static_range(1, COARSE_BINS):
        sums += (tl.zeros([THREADS], tl.float32),)
    for start in range(share.first * GATHER, share.live.number, share.parts * GATHER):
        x = tl.reshape(
            search.load_live(share.row, share.live, start, MIXED, TILE, GATHER)[0], [2, THREADS, 8]
        )
        masses = mass(x, row_max, scale)
        grown: tl.tuple = ()
        for j in tl.static_range(1, COARSE_BINS):
            grown += (sums[j - 1] + tl.sum(tl.sum(tl.where(x >= _pivot(job, j), masses, 0.0), 0), 1),)
        sums = grown
    bins, totals = tl.arange(0, COARSE_BINS), tl.zeros([COARSE_BINS], tl.float32)
    for j in tl.static_range(1, COARSE_BINS):
        totals = tl.where(bins == j, tl.sum(sums[j - 1]), totals)
    tl.atomic_add(share.ptr + HEADER + bins, _units(totals), sem="relaxed")

    if _is_last(share):
        reached = tl.load(share.ptr + HEADER + bins, volatile=True)
        chosen = tl.max(tl.where(reached >= job.goal, bins, 0))
        is_top = chosen == COARSE_BINS - 1
        high = tl.where(is_top, job.low + job.span, rank_of(_pivot(job, chosen + 1)) - 1)
        low = rank_of(_pivot(job, chosen)).to(tl.int64)
        _narrow_to(share, low, high, tl.sum(tl.where(bins == chosen + 1, reached, 0)))


@triton.jit
def _reach(masses: tl.tensor, goal: tl.tensor) -> tl.tuple:
    """The highest bin with `goal` mass in or above it, and the mass above it.

    Should rounding leave the goal out of reach, that is bin 0, which keeps the whole bracket.
    """
    bins = tl.arange(0, masses.shape[0])
    chosen = tl.max(tl.where(tl.cumsum(masses, 0, reverse=True) >= goal, bins, 0))
    return chosen, tl.sum(tl.where(bins > chosen, masses, 0))


@triton.jit
def _fine_pass(share: Share, MIXED: tl.constexpr, TILE: tl.constexpr, GATHER: tl.constexpr) -> None:
    """Bin j sums the mass of the floats from `low + (j << shift)` up to the next bin."""
    job = share.job
    row_max, scale = float_at(job.row_max), float_at(job.scale)
    shift = tl.zeros([], tl.int32)
    while (job.span >> shift) >= BINS:
        shift += 1
    for start in range(share.first * GATHER, share.live.number, share.parts * GATHER):
        x = tl.reshape(
            search.load_live(share.row, share.live, start, MIXED, TILE, GATHER)[0], [GATHER * TILE]
        )
        offsets = (rank_of(x) - job.low.to(tl.int32)).to(tl.uint32, bitcast=True)  # those below wrap around
        places = (offsets >> shift.to(tl.uint32)).to(tl.int32)
        inside = offsets <= job.span.to(tl.uint32)
        tl.atomic_add(share.ptr + HEADER + places, _units(mass(x, row_max, scale)), inside, sem="relaxed")

    if _is_last(share):
        # Two short scans take far fewer registers than one long one.
        runs = tl.arange(0, BINS // RUN)[:, None] * RUN + tl.arange(0, RUN)[None, :]
        run, above = _reach(tl.sum(tl.load(share.ptr + HEADER + runs, volatile=True), 1), job.goal)
        masses = tl.load(share.ptr + HEADER + run * RUN + tl.arange(0, RUN), volatile=True)
        place, more = _reach(masses, job.goal - above)
        chosen = (run * RUN + place).to(tl.int64)
        high = job.low + tl.minimum(((chosen + 1) << shift) - 1, job.span)
        _narrow_to(share, job.low + (chosen << shift), high, above + more)


@triton.jit
def _last_pass(share: Share, MIXED: tl.constexpr, TILE: tl.constexpr, GATHER: tl.constexpr) -> None:
    job = share.job
    for start in range(share.first * GATHER, share.live.number, share.parts * GATHER):
        x, tiles = search.load_live(share.row, share.live, start, MIXED, TILE, GATHER)
        search.store_kept(share.live, x, tiles, float_at(job.row_max), float_at(job.scale), _threshold(job))


@triton.jit(do_not_specialize=["vocab"])
def spread_kernel(
    work: Workspace,
    logits_ptr: tl.tensor,  # this and the next give only the dtypes: a job has its rows' addresses
    d_ptr: tl.tensor,
    vocab: tl.tensor,
    width: tl.tensor,
    PASS: tl.constexpr,
    MIXED: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
    GATHER: tl.constexpr,
) -> None:
    jobs, like = tl.load(work.count), Row(logits_ptr, d_ptr, 0.0, vocab, width)
    items = jobs * _parts(jobs, TILES // GATHER)
    # It mostly runs once, so what the compiler would hoist out of it only takes registers.
    for item in tl.range(tl.program_id(0), items, tl.num_programs(0), disable_licm=True):
        share = _share(work, like, item, jobs, ALIGNMENT, TILES, GATHER)
        if share.first < share.parts:
            if PASS == "last":
                _last_pass(share, MIXED, TILE, GATHER)
            elif share.job.span > 0:
                if PASS == "coarse":
                    _coarse_pass(share, MIXED, TILE, GATHER)
                else:
                    _fine_pass(share, MIXED, TILE, GATHER)


def _alignment(*logits: torch.Tensor) -> int:
    """The bytes that every row's address is a multiple of, as far as that widens loads."""
    places = [x.data_ptr() for x in logits] + [s * x.element_size() for x in logits for s in x.stride()[:-1]]
    return 16 if all(place % 16 == 0 for place in places) else 2


def run(work: Workspace, tiles: Tiling, width: int, logits: torch.Tensor, d: torch.Tensor | None) -> None:
    """Finish the jobs for rows of `logits`, which are mixed with rows of `d`, if that is given."""
    gather = search.gather(tiles)
    rows = (logits, logits if d is None else d)
    programs = min(PROGRAMS, len(work.jobs) * triton.cdiv(logits.shape[-1], gather * tiles.tile))
    for name in ("coarse", *["fine"] * FINE_PASSES, "last"):
        spread_kernel[(programs,)](
            work,
            *rows,
            logits.shape[-1],
            width,
            PASS=name,
            MIXED=d is not None,
            # Atomics take one logit a thread. Wide loads would need a trip through shared memory first.
            ALIGNMENT=2 if name == "fine" else _alignment(*rows),
            TILE=tiles.tile,
            TILES=tiles.tiles,
            GATHER=gather,
            num_warps=WARPS,
            **OPTIONS,
        )
