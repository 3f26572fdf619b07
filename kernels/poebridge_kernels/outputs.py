"""What the steps return, on either backend. `poebridge_fast.ops` makes its own results public."""

from typing import NamedTuple

from torch import Tensor


class Quantized(NamedTuple):
    """Rows in FP8: `values * scales`."""

    values: Tensor  # float8_e4m3fn [..., size]
    scales: Tensor  # float32 [..., 1]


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


class Tree(NamedTuple):
    """N rows for each sequence, depth first, with the root in row 0 and likelier siblings first.

    So row i sees row j if j <= i < ends[j], and the drafter's best path takes the first rows.
    """

    tokens: Tensor  # [B, N]; -1 for the root, which is the text's last token, and for padding
    parents: Tensor  # [B, N]: the parent's row; -1 for the root and for padding
    depths: Tensor  # [B, N]; 0 for the root and for padding
    ends: Tensor  # [B, N]: the row after the node's last descendant; 0 for padding
    sizes: Tensor  # [B]: the nodes. Rows from here on are padding
    broken: Tensor  # [B, R] bool: the drafter's rows that hold NaN, +inf or nothing finite
    draft_rows: Tensor  # [B, N]: the drafter's row for the token after the node, or R if it has none


class Expanded(NamedTuple):
    """The nodes of a `Tree` that a causal drafter has read. Its row r holds the logits after node r."""

    tokens: Tensor  # [B, R], like the next
    parents: Tensor


class Walk(NamedTuple):
    """Each candidate's way through the tree. C is the number of its uniforms."""

    tokens: Tensor  # [B, K, C]: each chunk, then -1
    lengths: Tensor  # [B, K]
    paths: Tensor  # [B, K, C]: the row at which each token was drawn, then -1. A cache keeps the winner's
    log_b: Tensor  # [B, K, C] for the chunk's tokens, then 0; so is the next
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
