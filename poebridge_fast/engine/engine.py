"""What every decoding method shares: the state on the device, and the life of a request."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.profiler import record_function

from poebridge_kernels.layout import Broken, SamplingParams
from poebridge_kernels.outputs import Chunks, Uniforms

from .. import backends
from ..backends import Backend
from ..backends.params import sampling_params
from . import buckets
from .graphs import GraphFactory, Graphs
from .interfaces import EngineConfig, Models, Observer
from .penalties import mark
from .prefixes import Prefix, Saved, longest_match
from .request import Request
from .runners import DraftRunner, TargetRows, TargetRunner
from .state import DeviceState, Snapshot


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
    positions: int  # that the drafter proposes logits for


Key = TypeVar("Key", bound=RoundKey)


class Outcome(NamedTuple):
    """A round's candidates, on the device. They are good until the next round is launched."""

    chunks: Chunks
    drafts: Tensor | None = None  # [B, K, W], if the candidates had windows
    rows: TargetRows | None = None


class Step(NamedTuple):
    """One round, as `Engine.step` reports it. `after` holds its chunks."""

    before: Snapshot
    after: Snapshot
    outcome: Outcome


class Engine(ABC, Generic[Key]):
    """Owns the state, the caches and the graphs for requests of one `EngineConfig`.

        engine.begin(request)
        while not engine.done:
            chunks = engine.step().after

    It can then begin any request that it `fits`. A decoding method is a subclass with its own `_round`.
    """

    uses_target: ClassVar[bool] = True
    uses_drafter: ClassVar[bool] = True

    def __init__(self, models: Models, request: Request, runtime: Runtime = DEFAULT_RUNTIME) -> None:
        self.config = config = self.config_for(models, request)
        self.device = device = models.device
        self.backend = runtime.backend or backends.choose(config.backend, device)
        needed = self._slots_for(request)
        self.capacity = needed + -needed % 32
        if device.type == "cuda" or self.backend.capturable:
            self.capacity = buckets.slots(needed)
        self.state = DeviceState(config.batch, self.capacity, config.max_chunk, device)
        self.graphs = runtime.graphs(device, 0)
        self._target: TargetRunner | None = None
        self._drafter: DraftRunner | None = None
        self.request = request
        self.reused_tokens = 0  # of its prompts, those that the target did not have to read
        self.snapshot = self.state.load(request.prompts, 0, 0)  # as last read; nothing is active yet
        self._seed = torch.zeros(1, dtype=torch.int64, device=device)
        self._stops = torch.zeros(models.head.size, dtype=torch.bool, device=device)
        self._params = _params_of(request, device, models.lacking)
        self._launched: Outcome | None = None  # of the round that is queued, but not yet read

    @classmethod
    @abstractmethod
    def config_for(cls, models: Models, request: Request) -> EngineConfig: ...

    @abstractmethod
    def _keys(self, length: int) -> list[Key]:
        """The keys that a round of this request can have, when the longest text has this length."""

    @abstractmethod
    def _round(self, key: Key) -> Outcome:
        """From the drafter's logits to committed chunks. It is captured, so it must not read the device."""

    def _choose_key(self, host: Snapshot) -> Key:
        (key,) = self._keys(int(host.length.max()))
        return key

    def fits(self, request: Request) -> bool:
        """For a request with this engine's config: whether the buffers are long enough."""
        return self._slots_for(request) <= self.capacity

    @property
    def done(self) -> bool:
        return not self.snapshot.active.any()

    @property
    def draft_passes(self) -> int:
        return 0 if self._drafter is None else self._drafter.passes

    def begin(self, request: Request, prefixes: Sequence[Prefix] = ()) -> None:
        """Load a request's prompts and settings into the buffers, and prefill what `prefixes` do not hold."""
        self.request, self._launched = request, None
        matches = [longest_match(ids, prefixes) for ids in request.prompts]
        resumes = self._drafter is not None and self._drafter.model.resumes(request)
        drafted = [match.drafter if resumes else Saved() for match in matches]
        read = [match.target for match in matches]
        if self._observer is not None:  # the drafter gets only what the target reads
            read = [each.up_to(seen.length) for each, seen in zip(read, drafted, strict=True)]
        self.reused_tokens = sum(each.length for each in read)
        lookahead = self.config.draft_policy.lookahead
        self.snapshot = self.state.load(
            request.prompts, request.max_new_tokens, lookahead, [each.length for each in drafted]
        )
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

    def launch(self) -> Outcome:
        """Queue the next round, unless it is queued already. `step` does so by itself."""
        if self._launched is None:
            if self._drafter is not None:
                self._drafter.update(self.snapshot)
            self._launched = self._launch_round(self._choose_key(self.snapshot))
        return self._launched

    def step(self, run_ahead: bool = False) -> Step:
        """Run one round, and read its chunks.

        With `run_ahead`, a GPU starts on the next round before this returns. The step's `outcome` is then
        void, and `halt` takes effect a round late.
        """
        before, outcome = self.snapshot, self.launch()
        with record_function("poebridge.read"):
            self.snapshot, self._launched = self.state.read(), None
        _check_logits(self.snapshot)
        if run_ahead and self._launch_returns_early and not self.done:
            self.launch()
        return Step(before, self.snapshot, outcome)

    def halt(self, sequences: list[int]) -> None:
        """Make no more tokens for these."""
        self.state.draft_left[sequences] = 0
        self.snapshot = Snapshot(self.snapshot.table.copy())
        self.snapshot.draft_left[sequences] = 0

    def capture_all(self) -> None:
        """After `begin`: run every graph that shorter requests can need too. It ends the request."""
        self.halt(list(range(self.config.batch)))
        if self._drafter is not None:
            self._drafter.capture_passes(self.request)
        if self._target is not None:
            self._target.compile_prefill(self.request)
        if self._round_is_capturable:
            lengths = range(1, self.request.max_length + 1)  # a finished text can be the longest
            for key in dict.fromkeys(key for length in lengths for key in self._keys(length)):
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

    def _slots_for(self, request: Request) -> int:
        return request.max_length + self.config.max_rows + 1  # the last slot takes the writes of padding rows

    @property
    def _round_is_capturable(self) -> bool:
        """The drafter's steps are graphs of their own, so only the target has a say."""
        target_is_capturable = self._target is None or self._target.model.capturable
        return self.backend.capturable and target_is_capturable and self.request.processors is None

    @property
    def _launch_returns_early(self) -> bool:
        """Only graphs return long before they end. Running ahead with other steps would just delay chunks."""
        drafter_is_capturable = self._drafter is None or self._drafter.model.capturable
        return self.device.type == "cuda" and self._round_is_capturable and drafter_is_capturable

    def _launch_round(self, key: Key) -> Outcome:
        if self._drafter is not None:
            self._drafter.propose(key.positions)
        return self.graphs.run(self._round, key, self._round_is_capturable)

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


def _check_logits(host: Snapshot) -> None:
    if host.broken.any():
        row = int(host.broken.argmax())
        model, advice = "target", ", and that the logits processors leave some token"
        if host.broken[row] == Broken.DRAFTER:
            model, advice = "drafter", ""
        raise RuntimeError(
            f"the {model}'s logits hold NaN or +inf, or no finite value, in sequence {row} after "
            f"{host.new_tokens[row]} new tokens. Check its weights and dtype (float16 can overflow){advice}."
        )
