"""The trace: a round's tensors as `Round` records. Nothing here runs unless a trace was asked for."""

from collections.abc import Iterator

import numpy as np

from poebridge_kernels.outputs import Chunks

from ..results import Candidate, Round
from .rounds import Step


def rounds(index: int, step: Step, delivered: np.ndarray) -> Iterator[Round]:
    """One for each active sequence. `delivered` [B] counts the new tokens that the caller has kept so far."""
    before, after, outcome, *_ = step
    assert outcome is not None
    chunks = Chunks._make(x.cpu() for x in outcome.chunks)
    drafts = None if outcome.drafts is None else outcome.drafts.cpu()
    for b in np.flatnonzero(before.active).tolist():
        sequence = step.sequences[b]
        assert sequence is not None
        weights = chunks.log_weights[b].double().softmax(0).nan_to_num(0)
        candidates = []
        for k, temperature in enumerate(sequence.sampling.temperatures):
            length, corrected = int(chunks.lengths[b, k]), bool(chunks.ends_pass[b, k])
            # On a tree, a candidate's draft is the nodes that it passed, and its last draw is the correction.
            draft = (
                chunks.tokens[b, k, : length - 1] if drafts is None else drafts[b, k, : before.draft_left[b]]
            )
            candidates.append(
                Candidate(
                    temperature=temperature,
                    draft=[token for token in draft.tolist() if token >= 0],
                    kept=length - corrected,
                    correction=int(chunks.tokens[b, k, length - 1]) if corrected else None,
                    log_weight=float(chunks.log_weights[b, k]),
                    weight=float(weights[k]),
                )
            )
        position = int(before.new_tokens[b])
        size = 1 / float(weights.square().sum()) if weights.any() else 0.0
        kept = max(0, int(delivered[b]) - position)
        yield Round(index, b, position, candidates, size, int(after.winner[b]), kept)
