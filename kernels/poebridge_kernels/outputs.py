"""What the sampling steps return, on either backend. `poebridge_fast.ops` makes its own results public."""

from typing import NamedTuple

from torch import Tensor


class Uniforms(NamedTuple):
    """A round's random numbers: float64, never 0 and never 1."""

    draft: Tensor  # [B, K, W]
    accept: Tensor  # [B, K, W]
    correct: Tensor  # [B, K]
    select: Tensor  # [B]


class Draft(NamedTuple):
    """K drafted windows."""

    tokens: Tensor  # [B, K, W]; -1 where the drafter's row is broken
    log_q: Tensor  # [B, K, W]
    rows: Tensor  # opaque: lets `verify` judge by the very distributions that were drawn from


class Verdict(NamedTuple):
    """What verification leaves of each window."""

    tokens: Tensor  # [B, K, W]: each chunk, its correction included, then -1
    lengths: Tensor  # [B, K]
    corrected: Tensor  # [B, K] bool: the chunk's last token is a correction
    log_q: Tensor  # [B, K, W] for the chunk's tokens, then 0; so are the next two
    log_b: Tensor
    log_p: Tensor
    log_weights: Tensor  # [B, K]
    broken: Tensor  # [B, K]: 1 (drafter) or 2 (target) if the chunk ends at NaN, +inf or an all -inf row


class Chunks(NamedTuple):
    """The candidates of a round, as `commit` takes them."""

    tokens: Tensor  # [B, K, W]
    lengths: Tensor  # [B, K], like the rest
    ends_pass: Tensor  # bool: after this chunk the drafter must run again
    log_weights: Tensor
    broken: Tensor
