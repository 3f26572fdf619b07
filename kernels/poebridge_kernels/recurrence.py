"""What the kernels of the gated delta rule agree on. It needs no Triton.

A token's input is its channels, which are all heads' queries, keys and values, and then each value head's b
and a. The channels go through a causal convolution along the token's ancestors, and through SiLU. A query or
key x then becomes x / sqrt(sum(x^2) + 1e-6), and a query is divided by sqrt(key size). Neighbouring value
heads share a query and a key. Each has a state S [key size, value size], which a token changes:

    S *= exp(-exp(log_rate) * softplus(a + time_bias))
    S += outer(k, sigmoid(b) * (v - k @ S))
    output = q @ S

A state cannot be rolled back, so it lags behind its text. It holds the tokens before position `settled`. The
inputs of later ones wait in a journal, which is a ring by cache position, so a kept path moves there as keys
do. A pass first settles all that lies before its own rows, and so reads each state only once.
"""

from typing import NamedTuple

from torch import Tensor

NORM_EPS = 1e-6


class DeltaWeights(NamedTuple):
    convolution: Tensor  # [channels, taps]; the last tap is the token's own
    log_rates: Tensor  # [value heads], like the next
    time_biases: Tensor
    key_heads: int
    key_size: int
    value_size: int

    @property
    def inputs(self) -> int:
        """For each token."""
        return len(self.convolution) + 2 * len(self.log_rates)


class Recurrence(NamedTuple):
    """One layer's state. The journal has room for a round's rows, and for `taps` more."""

    states: Tensor  # float32 [slots, value heads, key size, value size]
    journal: Tensor  # [slots, length, inputs]; cache position p lies at p % length
    settled: Tensor  # int64 [slots]. All layers share it, so it changes only after a pass
