"""What the lookup keeps for each slot, and how it is indexed. It needs no Triton.

Both tables are hash tables of a fixed size, where a newer entry replaces an older one. So a round costs the
same after any text, and a collision only loses a guess.
"""

from typing import Any, NamedTuple

from torch import Tensor

LONGEST_MATCH = 32  # the text is indexed by its n-grams of 1, 2, 4 and so on up to this many tokens
MULTIPLIER = 40503  # of both hashes
WEIGHTS = 1000003  # an n-gram's hash weighs its i-th last token by i ** 3 * MULTIPLIER % WEIGHTS * 2 + 1
SURE_MATCH = 8.0  # see `match_odds`
RECYCLED_ROWS = 128  # the first of a tree
TOKEN_BITS, KEY_BITS = 24, 50
# How often the target picks one of an entry's tokens, after a pair of tokens and after one. Another context
# flattens its preferences among them, so their probabilities are raised to the power `FLATTENING`.
AFTER_PAIR, AFTER_TOKEN, FLATTENING = 0.6, 0.4, 0.6


class TextIndex(NamedTuple):
    """Where each n-gram of the text last occurred."""

    positions: Tensor  # int32 [B, a power of 2]: the position that followed it, or 0
    indexed: Tensor  # [B]: how many of the text's positions have been entered
    distance: Tensor  # [B]: how far back the last match lay. It stays a candidate, so it survives an edit


class Match(NamedTuple):
    """What followed the longest earlier occurrence of the text's end. It repeats if it reaches that end.

    See `match_length` for what counts as longest.
    """

    tokens: Tensor  # [B, n]
    log_chances: Tensor  # float32 [B, n]: of each, given those before it; -inf if nothing matches
    context: Tensor  # [B, 2]: the text's last two tokens; -1 before its first


class Successors(NamedTuple):
    """The target's likeliest tokens in the last row that ended on a given token, or pair of tokens.

    One more entry follows those E. It holds the tokens that were the likeliest most often, for any other end.
    """

    keys: Tensor  # [B, E], with E a power of 2; 0 is empty. Bits from `KEY_BITS` on are not part of the key
    tokens: Tensor  # int32 [B, E + 1, children], likeliest first
    log_chances: Tensor  # float32, likewise
    counts: Tensor  # int32 [B, V]: how often each token was the likeliest


def key_of(previous: Any, token: Any) -> Any:
    """For integers or tensors. `previous` is -1 in the key of one token."""
    return ((previous + 1) << TOKEN_BITS) + token + 1


def entry_of(previous: Any, token: Any, entries: int) -> Any:
    return ((previous + 1) * MULTIPLIER + token) & (entries - 1)


def match_length(common: Any, agreeing: Any) -> Any:
    """Of the last `LONGEST_MATCH` tokens, so many agree, and the `common` last ones all do.

    Those before a difference count too, at a quarter, if they are too many for chance. An edit leaves that.
    """
    return common + (agreeing - common >= LONGEST_MATCH // 2) * (agreeing - common) // 4


def match_odds(length: Any, short: float) -> Any:
    """That a match of this length goes on. `short` is what each of its first few tokens adds."""
    return length * short + (length / SURE_MATCH) * (length / SURE_MATCH)
