"""What every decoding method shares: the buffers that a round works on, and launching it.

Buffers begin with room for 512 new tokens, and then grow by at least half the text. Growing moves them, so
the graphs are captured anew. Under `torch.profiler`, a round's steps are ranges named `poebridge.*`, and a
replayed graph is one range.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from poebridge_kernels.outputs import Chunks, Uniforms

from .. import backends
from ..backends import Backend
from . import buckets, graphs
from .busy import Bucket, buckets_of, take
from .constraints import Masks
from .drafting import ProposalKey, Proposer
from .graphs import Carrier, GraphFactory, Graphs
from .interfaces import Cached, EngineConfig, Models
from .pool import Pool
from .profiling import record_function
from .rounds import Outcome
from .scoring import ScoreKey, Scorer
from .sequence import Sequence, Workload
from .settings import SamplingKey, SlotSettings
from .state import DeviceState, Snapshot
from .tree_builder import TreeBuilder

HEADROOM = 512  # new tokens that the buffers have room for at first, and at least after each growth


@dataclass(frozen=True)
class Runtime:
    """What an engine runs on. Tests and benchmarks bring their own, to watch it or to steer it."""

    backend: Backend | None = None  # None: the one that the options name
    graphs: GraphFactory = Graphs


DEFAULT_RUNTIME = Runtime()


@dataclass(frozen=True)
class RoundKey:
    """Everything on the host that a round's launches depend on. Each method adds its own fields."""

    sampling: SamplingKey
    draft: ProposalKey


Key = TypeVar("Key", bound=RoundKey)
T = TypeVar("T")


class Method(ABC, Generic[Key]):
    """A way to make a round, with the state, caches and graphs for one `EngineConfig`.

    It works on all slots at once, and skips those that are not active. The `Engine` says who is in them.
    """

    uses_target: ClassVar[bool] = True

    def __init__(self, models: Models, workload: Workload, runtime: Runtime = DEFAULT_RUNTIME) -> None:
        self.config = config = self.config_for(models, workload)
        self.device = device = models.device
        self.workload, self.backend = workload, runtime.backend or backends.choose(config.backend, device)
        self.capacity = self.capacity_for(workload.longest_prompt + HEADROOM, workload.max_length)
        self.state = DeviceState(config.slots, self.capacity, config.max_chunk, device)
        self.pool = None if config.pool is None else Pool(config.slots, config.pool)
        self.buckets = buckets_of(config.slots, config.max_rows, config.shared_rows)
        self.settings = SlotSettings(models, config)
        self.masks = Masks(config.slots, config.max_rows, models.vocab_size, device, self.backend.capturable)
        self._carrier = Carrier()
        self.graphs, self._new_graphs = runtime.graphs(device, 0), runtime.graphs
        self.is_warm = False  # it was warmed up, and has not grown since
        self.scorer: Scorer | None = None
        self.proposer: Proposer | None = None
        self.no_passes = torch.full_like(self.state.length, -1)  # makes uniforms depend on positions alone

    @classmethod
    @abstractmethod
    def config_for(cls, models: Models, workload: Workload) -> EngineConfig: ...

    @abstractmethod
    def _keys(self, sampling: SamplingKey, length: int) -> list[Key]:
        """The keys that a round can have, when the longest text has this length."""

    @abstractmethod
    def _round(self, key: Key) -> Outcome:
        """From the drafter to committed chunks. It is captured, so it must not read the device.

        With a constraint it is not, and only its stages are: see `_stage`.
        """

    def _choose_key(self, host: Snapshot, sampling: SamplingKey, length: int, busy: int) -> Key:
        (key,) = self._keys(sampling, length)
        return key

    def reset(self, workload: Workload) -> None:
        """For another workload with this config."""
        self.workload = workload

    def admit(self, slots: list[int], sequences: list[Sequence]) -> None:
        self.settings.load(slots, sequences)
        self.masks.admit(slots, sequences)
        self.state.write_texts(slots, [each.prompt for each in sequences])

    def launch(self, host: Snapshot, length: int, busy: int) -> Outcome:
        """Queue a round, after texts of at most this length, of which at most `busy` are active."""
        self.make_room(length, int(host.max_length.max()))
        self.masks.begin_round()
        if self.scorer is not None:
            self.scorer.model.before_round(host)
        return self._launch(self._choose_key(host, self.settings.key(host.active), length, busy), host)

    def made_pass(self, host: Snapshot) -> bool:
        """Whether the drafter ran in the round that was just read, which began from this state."""
        return self.proposer is not None and bool(self.proposer.wanted(host).any())

    def capture_all(self, idle: Snapshot, constraints: bool) -> None:
        """With no slot active: run and pin every graph that the workload and loaded settings can need.

        With `constraints`, that includes the graphs for sequences that have those settings and a constraint.
        """
        workload, sampling = self.workload, self.settings.key(np.ones(self.config.slots, dtype=bool))
        samplings = [sampling]
        if constraints:
            self.masks.allocate()
            samplings.append(replace(sampling, constrained=True))
        self.make_room(workload.max_length, workload.max_length)
        drafts = self.proposer is not None and self.proposer.model.capturable
        keys: list[Key] = []
        for each in samplings if self._round_is_capturable or drafts else ():
            keys += self._keys_within(each, 1, workload.max_length)  # a finished text can be the longest
        with graphs.pinned():
            for model, state in self.caches():
                with backends.on(state.device):
                    model.compile_prefill(state, workload.longest_prompt, workload.options.reuse_prefix)
            if self.proposer is not None:
                self.proposer.capture_passes(workload.max_length)
            for key in dict.fromkeys(keys):
                if self._round_is_capturable:
                    self._launch(key, idle)
                elif self.proposer is not None:
                    self.proposer.prepare(key.draft, idle)
        self.wait()

    def caches(self) -> list[tuple[Cached, DeviceState]]:
        """The target's, and then the drafter's, each with the state on its device. One may hold nothing."""
        return [
            (self.scorer.model if self.scorer else Cached(), self.state),
            (self.proposer.model, self.proposer.shared_state()) if self.proposer else (Cached(), self.state),
        ]

    def capacity_for(self, length: int, max_length: int) -> int:
        """The cache positions that a round needs after texts of this length. The last takes padding rows."""
        needed = min(length + self.config.draft_policy.lookahead, max_length) + self.config.max_rows + 1
        is_bucketed = self.device.type == "cuda" or self.backend.capturable
        return buckets.kv_length(needed) if is_bucketed else needed + -needed % 32

    def make_room(self, length: int, max_length: int) -> None:
        """Grow, if a round after texts of this length needs it. That voids the graphs, so steps are large."""
        if self.capacity_for(length, max_length) > self.capacity:
            self.wait()
            self.capacity = self.capacity_for(length + max(HEADROOM, length // 2), max_length)
            self.graphs, self.is_warm = self._new_graphs(self.device, 0), False
            for model, _ in self.caches():
                model.grow(self.capacity)
            self.state.grow(self.capacity)
            if self.proposer is not None:
                self.proposer.follow_growth()

    def reserve(self, slot: int, tokens: int) -> None:
        """Give a slot room for a text of this length, if the slots share a pool."""
        if self.pool is not None and (arrangement := self.pool.resize(slot, tokens)) is not None:
            for model, state in self.caches():
                with backends.on(state.device):
                    model.rearrange(arrangement)

    def wait(self) -> None:
        for device in {self.device, self.proposer.model.device if self.proposer else self.device}:
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()

    @property
    def launch_returns_early(self) -> bool:
        """Only graphs return long before they end. Running ahead with other steps would just delay chunks."""
        return self._round_is_capturable and (self.proposer is None or self.proposer.model.capturable)

    @property
    def looks_ahead(self) -> bool:
        """Whether a round is one graph, whose key needs only a bound on the texts' length."""
        proposer = self.proposer
        return self._round_is_capturable and (
            proposer is None or (proposer.lookahead is None and self._draft_key(1, 1).inline)
        )

    @property
    def _round_is_capturable(self) -> bool:
        """A drafter that cannot join the round's graph runs before it, so only the target has a say."""
        target_is_capturable = self.scorer is None or self.scorer.model.capturable
        return self.backend.capturable and target_is_capturable and self.workload.processors is None

    def _add_target(self, models: Models) -> Scorer:
        """After `_add_drafter`, if there is a drafter."""
        reader = None if self.proposer is None else self.proposer.model.reader
        model = models.target(self.config, self.capacity, self.backend, reader)
        self.scorer = Scorer(model, self.state, self.settings.penalties, self.masks, self.backend.capturable)
        return self.scorer

    def _add_drafter(self, models: Models, max_positions: int, canvas: Tensor | None = None) -> Proposer:
        is_apart = models.draft_device != self.device
        backend = backends.choose(self.config.backend, models.draft_device) if is_apart else self.backend
        model = models.drafter(self.config, self.capacity, backend)
        builder = TreeBuilder(model, backend, self.config, models.vocab_size)
        self.proposer = Proposer(model, builder, self.state, max_positions, self._new_graphs, canvas)
        return self.proposer

    def _keys_within(self, sampling: SamplingKey, shortest: int, longest: int) -> list[Key]:
        """For all these lengths. A key that has changed with the length never comes back."""
        if (keys := self._keys(sampling, shortest)) == self._keys(sampling, longest):
            return keys
        middle = (shortest + longest) // 2
        return self._keys_within(sampling, shortest, middle) + self._keys_within(
            sampling, middle + 1, longest
        )

    def _draft_key(self, positions: int, length: int, bucket: Bucket | None = None) -> ProposalKey:
        """By default, for a round of all the slots."""
        bucket = bucket or self.buckets[-1]
        if self.proposer is None:
            return ProposalKey(bucket, 0)
        return self.proposer.key(bucket, positions, length, self._round_is_capturable)

    def _score_key(self, sampling: SamplingKey, length: int, rows: int) -> ScoreKey:
        assert self.scorer is not None
        return self.scorer.key(length, rows, sampling, self.workload.keeps_logits)

    def _launch(self, key: Key, host: Snapshot) -> Outcome:
        if self.proposer is not None:
            self.proposer.prepare(key.draft, host)
        return self.graphs.run(self._round, key, self._round_is_capturable and not key.sampling.constrained)

    def _stage(
        self, step: Callable[..., T], key: Key, *inputs: Any, part: Hashable = None, is_last: bool = False
    ) -> T:
        """`step(key, *inputs)`, as a part of a round. The inputs must be the results of earlier stages.

        A constraint needs the round's drafts on the host. So then each stage is a graph of its own. If it
        depends on only a `part` of the key, all keys with that part share the graph.
        """
        if not (key.sampling.constrained and self._round_is_capturable):
            return step(key, *inputs)

        def staged(_: Any) -> T:
            result = step(key, *inputs)
            return result if is_last else self._carrier.carried(step.__name__, result)

        return self.graphs.run(staged, (step.__name__, part or key), True)

    def _uniforms(self, passes: Tensor, window: int, slots: Tensor | None = None) -> Uniforms:
        keys, passes, positions = (
            take(x, slots) for x in (self.settings.keys, passes, self.state.new_tokens)
        )
        return self.backend.uniforms(keys, passes, positions, self.config.candidates, window)

    def _commit(self, winners: Tensor, chunks: Chunks) -> None:
        state, lookahead = self.state, self.config.draft_policy.lookahead
        with record_function("poebridge.commit"):
            self.backend.commit(state.token_ids, state.table, winners, chunks, self.settings.stops, lookahead)
