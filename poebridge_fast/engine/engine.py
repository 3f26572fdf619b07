"""What every decoding method shares: the state on the device, and the life of a request."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Generic, TypeVar

import torch
from torch import Tensor
from torch.profiler import record_function

from poebridge_kernels.layout import SamplingParams
from poebridge_kernels.outputs import Chunks, Uniforms

from .. import backends
from ..backends import Backend
from ..backends.params import sampling_params
from . import buckets, graphs
from .graphs import GraphFactory, Graphs
from .interfaces import EngineConfig, Models, Observer
from .penalties import mark
from .prefixes import Prefix, Saved, longest_match
from .request import Request
from .rounds import Outcome, RoundQueue, Step
from .runners import DraftRunner, ProposalKey, TargetRunner
from .state import DeviceState, Snapshot

HEADROOM = 512  # new tokens that the buffers have room for at first, and at least after each growth


@dataclass(frozen=True)
class Runtime:
    """What an engine runs on. Tests and benchmarks bring their own, to watch it or to steer it."""

    backend: Backend | None = None  # None: the one that the request names
    graphs: GraphFactory = Graphs


DEFAULT_RUNTIME = Runtime()


@dataclass(frozen=True)
class SamplingKey:
    """Which of the sampling's optional parts run."""

    truncates: bool
    drops_out: bool  # the drafter has a say, and lacks tokens


@dataclass(frozen=True)
class RoundKey:
    """Everything on the host that a round's launches depend on. Each method adds its own fields."""

    sampling: SamplingKey
    draft: ProposalKey


Key = TypeVar("Key", bound=RoundKey)


class Engine(ABC, Generic[Key]):
    """Owns the state, the caches and the graphs for requests of one `EngineConfig`.

        engine.begin(request)
        while not engine.done:
            chunks = engine.step().after

    It can then begin any request with that config; its buffers grow with the texts.
    A decoding method is a subclass with its own `_round`.
    """

    uses_target: ClassVar[bool] = True
    uses_drafter: ClassVar[bool] = True

    def __init__(self, models: Models, request: Request, runtime: Runtime = DEFAULT_RUNTIME) -> None:
        self.config = config = self.config_for(models, request)
        self.device = device = models.device
        self.backend = runtime.backend or backends.choose(config.backend, device)
        self.capacity = self._capacity_for(request, request.longest_prompt + HEADROOM)
        self.state = DeviceState(config.batch, self.capacity, config.max_chunk, device)
        self.graphs, self._new_graphs = runtime.graphs(device, 0), runtime.graphs
        self.is_warm = False  # it was warmed up, and has not grown since
        self._target: TargetRunner | None = None
        self._drafter: DraftRunner | None = None
        self.request = request
        self.draft_passes = 0
        self.reused_tokens = 0  # of its prompts, those that the target did not have to read
        self._rounds = RoundQueue(self.state, self.state.load(request.prompts, 0, 0))  # nothing is active yet
        self._seed = torch.zeros(1, dtype=torch.int64, device=device)
        self._stops = torch.zeros(models.head.size, dtype=torch.bool, device=device)
        self._params = _params_of(request, device, models.lacking)

    @classmethod
    @abstractmethod
    def config_for(cls, models: Models, request: Request) -> EngineConfig: ...

    @abstractmethod
    def _keys(self, length: int) -> list[Key]:
        """The keys that a round of this request can have, when the longest text has this length."""

    @abstractmethod
    def _round(self, key: Key) -> Outcome:
        """From the drafter to committed chunks. It is captured, so it must not read the device."""

    def _choose_key(self, length: int) -> Key:
        (key,) = self._keys(length)
        return key

    def fits(self, request: Request) -> bool:
        """For a request with this engine's config: whether it can begin without growing."""
        return self._capacity_for(request, request.longest_prompt) <= self.capacity

    @property
    def snapshot(self) -> Snapshot:
        """The state, as it was last read."""
        return self._rounds.snapshot

    @property
    def done(self) -> bool:
        return not self.snapshot.active.any()

    def begin(self, request: Request, prefixes: Sequence[Prefix] = ()) -> None:
        """Load a request's prompts and settings into the buffers, and prefill what `prefixes` do not hold."""
        self.request, self.draft_passes = request, 0
        self._rounds.discard()
        self._make_room(request.longest_prompt)
        matches = [longest_match(ids, prefixes) for ids in request.prompts]
        resumes = self._drafter is not None and self._drafter.model.resumes(request)
        drafted = [match.drafter if resumes else Saved() for match in matches]
        read = [match.target for match in matches]
        if self._observer is not None:  # the drafter gets only what the target reads
            read = [each.up_to(seen.length) for each, seen in zip(read, drafted, strict=True)]
        self.reused_tokens = sum(each.length for each in read)
        lookahead = self.config.draft_policy.lookahead
        host = self.state.load(
            request.prompts, request.max_new_tokens, lookahead, [each.length for each in drafted]
        )
        self._rounds = RoundQueue(self.state, host)
        self._seed.fill_(request.seed - 2**64 if request.seed >= 2**63 else request.seed)
        mark(self._stops, request.stop_ids)
        params = _params_of(request, "cpu")
        self._params.temperatures.copy_(params.temperatures)
        self._params.settings.copy_(params.settings)
        self._params = self._params._replace(truncates=params.truncates)
        if self._drafter is not None:
            self._drafter.begin(request, drafted)
        if self._target is not None:
            self._target.begin(request, read)
        self._wait()  # so that a caller's clock can tell the prefill from the rounds

    def launch(self) -> None:
        """Queue one more round. `step` does so by itself."""
        host, length = self.snapshot, int(self.snapshot.length.max())
        if self.looks_ahead:
            # The bound that is known a round early, even if more is known now: a key changes the rounding.
            earlier = length if self._rounds else int((host.length - host.chunk_len).max())
            length = min(earlier + self.config.max_chunk, self.request.max_length)
        self._make_room(length)
        self._rounds.add(self._launch_round(self._choose_key(length)))

    def step(self, run_ahead: bool = False) -> Step:
        """Run one round, and read its chunks.

        With `run_ahead`, a GPU has the next round queued before this returns, and if its key can be known so
        early, before this one is read. The step's `outcome` is then void.
        """
        host, run_ahead = self.snapshot, run_ahead and self._launch_returns_early
        if not self._rounds:
            self.launch()
        budget_lasts = (host.active & (host.max_length - host.length > self.config.max_chunk)).any()
        if run_ahead and self.looks_ahead and budget_lasts:
            self.launch()
        step = self._rounds.read()
        self.draft_passes += self._made_pass(host)
        if run_ahead and not self._rounds and not self.done:
            self.launch()
        return step

    def halt(self, sequences: list[int]) -> None:
        """Make no more tokens for these. What a queued round makes of them is discarded."""
        self._rounds.halt(sequences)

    def capture_all(self) -> None:
        """After `begin`: run and pin every graph that this request or a shorter one can need. It ends it."""
        request = self.request
        self.halt(list(range(self.config.batch)))
        self._make_room(request.max_length)
        lengths = range(1, request.max_length + 1)  # a finished text can be the longest
        keys = list(dict.fromkeys(key for length in lengths for key in self._keys(length)))
        with graphs.pinned():
            if self._drafter is not None:
                self._drafter.capture_passes(request, keys[0].draft)
            if self._target is not None:
                self._target.compile_prefill(request)
            for key in keys if self._round_is_capturable else ():
                self._launch_round(key)
        self._wait()

    def save(self) -> list[Prefix]:
        """Once `done`: each text with its caches, for a later `begin`."""
        assert self._target is not None and self.request.steps is None, "there is no cache to save"
        host, prefixes = self.snapshot, []
        texts = self.state.token_ids[:, : host.length.max()].cpu().numpy()
        for b, length in enumerate(host.length.tolist()):
            drafter = Saved() if self._drafter is None else self._drafter.model.save(b, host)
            prefixes.append(Prefix(texts[b, :length].copy(), self._target.model.save(b, length - 1), drafter))
        self._wait()  # the next call may be on another stream
        return prefixes

    def finish(self) -> None:
        """Let go of the request's functions, which may refer to the models."""
        self._rounds.discard()
        self.request = replace(self.request, processors=None, steps=None)

    def _add_target(self, models: Models) -> TargetRunner:
        """After `_add_drafter`, if there is a drafter."""
        model = models.target(self.config, self.capacity, self.backend, self._observer)
        self._target = TargetRunner(model, models.head, self.state, bucketed=self.backend.capturable)
        return self._target

    def _add_drafter(
        self, models: Models, runtime: Runtime, max_positions: int, canvas: Tensor | None = None
    ) -> DraftRunner:
        model = models.drafter(self.config, self.capacity, self.backend)
        self._drafter = DraftRunner(model, models.head, self.state, max_positions, runtime.graphs, canvas)
        return self._drafter

    @property
    def _observer(self) -> Observer | None:
        return None if self._drafter is None else self._drafter.model.observer

    def _capacity_for(self, request: Request, length: int) -> int:
        """The slots that a round needs after texts of this length. The last takes padding rows' writes."""
        end = min(length + self.config.draft_policy.lookahead, request.max_length)
        needed = end + self.config.max_rows + 1
        return (
            buckets.slots(needed)
            if self.device.type == "cuda" or self.backend.capturable
            else needed + -needed % 32
        )

    def _make_room(self, length: int) -> None:
        """Grow, if a round after texts of this length needs it. That voids the graphs, so steps are large."""
        if self._capacity_for(self.request, length) > self.capacity:
            self._wait()
            self.capacity = self._capacity_for(self.request, length + max(HEADROOM, length // 2))
            self.graphs, self.is_warm = self._new_graphs(self.device, 0), False
            self.state.grow(self.capacity)
            if self._drafter is not None:
                self._drafter.grow(self.capacity)
            if self._target is not None:
                self._target.model.grow(self.capacity)

    @property
    def _round_is_capturable(self) -> bool:
        """A drafter that cannot join the round's graph runs before it, so only the target has a say."""
        target_is_capturable = self._target is None or self._target.model.capturable
        return self.backend.capturable and target_is_capturable and self.request.processors is None

    @property
    def _launch_returns_early(self) -> bool:
        """Only graphs return long before they end. Running ahead with other steps would just delay chunks."""
        drafter_is_capturable = self._drafter is None or self._drafter.model.capturable
        return self._round_is_capturable and drafter_is_capturable

    @property
    def looks_ahead(self) -> bool:
        """Whether a round is one graph, whose key needs only a bound on the texts' length."""
        is_whole = self._drafter is None or self._draft_key(1, 1).plan is not None
        return self._round_is_capturable and is_whole

    def _draft_key(self, positions: int, length: int) -> ProposalKey:
        assert self._drafter is not None
        return self._drafter.key(positions, length, self._round_is_capturable)

    def _launch_round(self, key: Key) -> Outcome:
        if self._drafter is not None:
            self._drafter.prepare(key.draft, self.snapshot)
        return self.graphs.run(self._round, key, self._round_is_capturable)

    def _made_pass(self, host: Snapshot) -> bool:
        """Whether the drafter ran in the round that was just read, which began from this state."""
        return self._drafter is not None and bool(self._drafter.wanted(host).any())

    def _wait(self) -> None:
        for device in {self.device, self.device if self._drafter is None else self._drafter.model.device}:
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()

    @property
    def _sampling_key(self) -> SamplingKey:
        drops_out = self._params.lacking is not None and self.request.options.mixture_weight > 0
        return SamplingKey(self._params.truncates, drops_out)

    def _params_for(self, key: RoundKey) -> SamplingParams:
        lacking = self._params.lacking if key.sampling.drops_out else None
        return self._params._replace(truncates=key.sampling.truncates, lacking=lacking)

    def _uniforms(self, passes: Tensor | None, window: int) -> Uniforms:
        return self.backend.uniforms(
            self._seed, passes, self.state.new_tokens, self.config.candidates, window
        )

    def _commit(self, winners: Tensor, chunks: Chunks) -> None:
        state, lookahead = self.state, self.config.draft_policy.lookahead
        with record_function("poebridge.commit"):
            self.backend.commit(state.token_ids, state.table, winners, chunks, self._stops, lookahead)


def _params_of(request: Request, device: torch.device | str, lacking: tuple[int, ...] = ()) -> SamplingParams:
    weight, truncation = request.options.mixture_weight, (request.top_k, request.top_p, request.min_p)
    return sampling_params(request.temperatures, request.temperature, weight, *truncation, device, lacking)
