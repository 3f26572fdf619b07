"""Rounds on the busy slots alone, so that those share the rows which the idle ones would waste.

The host picks a `Bucket` with room for the busy slots, and the device finds which ones they are. So one graph
serves a lone sequence in any slot. The round's tensors then have one entry for each of those `slots` [n].
Caches and tables keep one for every slot of the engine. Where `slots` is None, the two are the same.
"""

from typing import Any, NamedTuple, TypeVar, cast

from torch import Tensor

T = TypeVar("T")


class Bucket(NamedTuple):
    """The size of a round."""

    slots: int  # it runs on so many, and idle ones make up the number
    rows: int  # for each of them


def buckets_of(slots: int, rows: int, shared_rows: int | None) -> list[Bucket]:
    """For 1, 2, 4 and so on up to all the slots, which share `shared_rows`. If None, each gets `rows`."""
    if shared_rows is None:
        return [Bucket(slots, rows)]
    counts = [1 << power for power in range((slots - 1).bit_length())] + [slots]
    return [Bucket(count, min(rows, shared_rows // count)) for count in counts]


def take(x: T, slots: Tensor | None) -> T:
    """The slots' entries of a tensor [B, ...], or of each tensor in a named tuple."""
    if slots is None or x is None:
        return x
    if isinstance(x, Tensor):
        return cast(T, x.index_select(0, slots))
    fields: Any = x
    return cast(T, fields._make(take(each, slots) for each in fields))


def put(x: Tensor, slots: Tensor | None, values: Tensor) -> Tensor:
    """Overwrite the slots' entries of x [B, ...], and return it."""
    return x.copy_(values) if slots is None else x.index_copy_(0, slots, values)


def spread(x: T, slots: Tensor | None, batch: int) -> T:
    """The reverse of `take`. The other slots' entries are 0."""
    if slots is None:
        return x
    if isinstance(x, Tensor):
        return cast(T, put(x.new_zeros(batch, *x.shape[1:]), slots, x))
    fields: Any = x
    return cast(T, fields._make(spread(each, slots, batch) for each in fields))
