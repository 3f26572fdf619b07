"""What a call reports: statistics, and the trace."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    new_tokens: int  # delivered, over all sequences
    rounds: int  # run; one round serves the whole batch
    draft_passes: int  # a causal drafter's steps for one round count as one pass
    zero_weight_rounds: int  # of `sequence_rounds`, those in which every candidate had weight zero
    sequence_rounds: int  # rounds that delivered tokens, summed over the sequences
    prefill_seconds: float  # set-up and the prompt
    decode_seconds: float  # the rounds, with any compiling and capturing that they needed
    reused_tokens: int = 0  # of the prompts, those that `reuse_prefix` spared the target

    @property
    def tokens_per_round(self) -> float:
        """The mean chunk length of one sequence."""
        return self.new_tokens / max(self.sequence_rounds, 1)

    @property
    def seconds(self) -> float:
        return self.prefill_seconds + self.decode_seconds

    @property
    def tokens_per_second(self) -> float:
        return self.new_tokens / self.seconds


@dataclass(frozen=True)
class Candidate:
    temperature: float
    draft: list[int]  # the whole window, as drafted; on a tree, the nodes that the walk passed
    kept: int  # how many of those tokens were accepted
    correction: int | None  # on a tree, the walk's last draw
    log_weight: float
    weight: float  # its share of the round's total; 0 for all if that is zero


@dataclass(frozen=True)
class Round:
    """One round of one sequence."""

    index: int
    row: int  # the sequence's place in the batch
    position: int  # new tokens before this round
    candidates: list[Candidate]
    effective_sample_size: float
    winner: int
    delivered: int  # tokens of the winner's chunk that no stopping criterion has cut off
