"""Lengths are rounded up to buckets, so that a few graphs and buffers serve them all."""


def _round_up(n: int, step: int) -> int:
    return -(-n // step) * step


def kv_length(n: int) -> int:
    """For cache sizes. Unused positions cost memory, but no time."""
    return kv_bound(n) if n <= 4096 else _round_up(n, 2048)


def kv_bound(n: int) -> int:
    """For a round's `max_kv_len`. Each takes its own graphs, so these lie far apart, even past the cache."""
    return max(512, 1 << (n - 1).bit_length())


def tokens(n: int) -> int:
    """For a drafter pass. Padding costs as much as text does, so these lie close together."""
    next_power_of_2 = 1 << (n - 1).bit_length()
    return _round_up(n, max(32, next_power_of_2 // 32))
