"""Independent sequences in fixed slots: they join, make tokens round by round, and leave."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .. import backends
from .method import Method
from .prefixes import Prefix, Saved
from .profiling import record_function
from .rounds import RoundQueue, Step
from .sequence import Logprobs, Sequence, Workload
from .snapshots import Snapshots
from .state import Snapshot

PREFILL_CHUNK = 256  # prompt tokens between two rounds, which bounds the wait of those that are decoding
LONE_GPU_CHUNK = 2048  # while none decodes. A smaller pass would be bound by its launches
SCORED_ROWS = 256  # of a prompt that is scored, whose logits exist at a time. Any prefill takes so many
_NO_PREFIX = Prefix(np.zeros(0, dtype=np.int64))


class Engine:
    """A slot is free, or reads its sequence's prompt, or decodes.

        engine.admit(sequence)
        while engine.busy:
            for delta in engine.step().deltas():
                ...

    A sequence that fails, ends or is aborted frees its slot at once, and changes nothing for the others.
    """

    def __init__(self, method: Method) -> None:
        self.method = method
        self._rounds = RoundQueue(method.state)
        self.reset(method.workload)

    def reset(self, workload: Workload) -> None:
        """Forget every sequence and cached text, for another workload with the method's config."""
        self._rounds.clear()
        self.method.reset(workload)
        self.free = OrderedDict.fromkeys(range(workload.slots))  # the longest idle first
        for slot in self.free:
            self.method.reserve(slot, 0)
        self.cached: set[int] = set()  # free slots whose caches hold their last text
        self.fault: Exception | None = None  # in queueing a round early; the next step raises it
        self.draft_passes = 0
        self.reused_tokens = 0  # of the prompts, those that the target did not have to read
        self._reused = np.zeros(workload.slots, dtype=np.int64)  # the same, for each slot's
        self._sequences: list[Sequence | None] = [None] * workload.slots
        self._slots: dict[Sequence, int] = {}
        # Those not yet on the device, each with the text that it starts from, and how much of that it takes.
        self._admitted: dict[int, tuple[Prefix | int, int]] = {}
        self._prefilling = np.zeros(workload.slots, dtype=bool)
        self._read = np.zeros((2, workload.slots), dtype=np.int64)  # of each prompt, by target and drafter
        rereads = 0 if self.method.proposer is None else self.method.proposer.model.rereads
        self._snapshots = [Snapshots(model, workload.slots, rereads) for model, _ in self.method.caches()]
        self._is_offered = np.zeros(workload.slots, dtype=bool)
        self._prompt_logprobs: dict[int, list[Logprobs]] = {}  # by slot, until its first round

    def drain(self) -> None:
        """Before the engine is put away: end its rounds, and drop the caller's objects. `reset` follows."""
        self._rounds.wait()
        self._sequences, self._slots, self._admitted = [], {}, {}
        self.method.workload = replace(self.method.workload, processors=None)  # they may refer to the models

    @property
    def snapshot(self) -> Snapshot:
        """The state, as it was last read."""
        return self._rounds.snapshot

    @property
    def busy(self) -> bool:
        return bool(self._slots)

    def admit(
        self,
        sequence: Sequence,
        slot: int | None = None,
        prefix: Prefix | int | None = None,
        length: int = 0,
        is_offered: bool = False,
    ) -> None:
        """Give it a free slot. It skips `length` tokens, which `prefix` or the text of that slot begins with.

        Such a slot must be `cached`, or be decoding. The prompt's last token is never among them. If its own
        text `is_offered` to later ones, as with `reuse_prefix`, it gets any snapshots that those need.
        """
        slot = next(iter(self.free)) if slot is None else slot
        del self.free[slot]
        self._admitted[slot] = (_NO_PREFIX if prefix is None else prefix, length)
        self._is_offered[slot] = is_offered or self.method.workload.options.reuse_prefix
        self.cached.discard(slot)
        self._sequences[slot], self._slots[sequence] = sequence, slot
        if sequence.scores_prompt:
            self._prompt_logprobs[slot] = []

    def forget(self, slot: int) -> None:
        """Drop a free slot's text, so that others can have its memory."""
        self.cached.discard(slot)
        self.free.move_to_end(slot, last=False)  # it holds nothing, so it is the first to be taken
        for snapshots in self._snapshots:
            snapshots.skip(slot)
        if self.method.pool is not None:
            self.method.reserve(slot, 0)
            for model, _ in self.method.caches():  # a model's own forward keeps a cache for each text
                model.admit({slot: Saved()})

    def is_reading(self, slot: int) -> bool:
        """Whether its sequence's prompt is yet to be read to the end."""
        return slot in self._admitted or bool(self._prefilling[slot])

    def abort(self, sequence: Sequence) -> None:
        """Make no more tokens for it, and discard what a queued round makes. One that has left is ignored.

        What has been read of its prompt stays cached, so a client that tries again does not start over.
        """
        if (slot := self._slots.get(sequence)) is not None:
            is_cached, (read, by_drafter) = not self.is_reading(slot), self._read[:, slot]
            if self._prefilling[slot] and 0 < read <= by_drafter:
                host, is_cached = self.snapshot.copy(), True
                host.length[slot] = host.prompt_len[slot] = host.draft_start[slot] = read + 1
                self._rounds.write(np.array([slot]), host)
            self._admitted.pop(slot, None)
            self._prefilling[slot] = False
            self._rounds.halt(slot)
            self._vacate(slot, is_cached)

    def step(self, run_ahead: bool = False) -> Step:
        """Read some of the new prompts, run one round if any sequence is ready, and return its chunks.

        With `run_ahead`, a GPU has the next round queued before this returns, and if its key can be known so
        early, before this one is read. The step's `outcome` is then void.
        """
        if self.fault is not None:
            raise self.fault
        method, is_decoding = self.method, self.snapshot.active.any()
        self.prefill(LONE_GPU_CHUNK if method.device.type == "cuda" and not is_decoding else PREFILL_CHUNK)
        host, sequences = self.snapshot, self._sequences.copy()
        run_ahead = run_ahead and method.launch_returns_early
        if not self._rounds:
            if not host.active.any():
                return Step(host, host, None, sequences, self._reused, {}, {})
            self.launch()
        needs_host = method.settings.key(host.active).needs_host
        budget_lasts = (host.active & (host.max_length - host.length > method.config.max_chunk)).any()
        if run_ahead and method.looks_ahead and budget_lasts and not needs_host:
            self.launch()
        scored = {b: self._prompt_logprobs.pop(b) for b in list(self._prompt_logprobs) if host.active[b]}
        step = Step(host, *self._rounds.read(), sequences, self._reused.copy(), {}, scored)
        if needs_host:
            _follow_on_host(step)
        self.draft_passes += method.made_pass(host)
        for slot in np.flatnonzero(host.active & ~step.after.active).tolist():
            self._vacate(slot, is_cached=not step.after.broken[slot])
        if run_ahead and not self._rounds and step.after.active.any():
            try:
                self.launch()
            except Exception as fault:  # the constraints have followed this round, so it must be delivered
                self.fault = fault
        return step

    def prefill(self, tokens: int | None = None) -> None:
        """Read about so many tokens of the new prompts, or all. `step` does so by itself."""
        self.load()
        if not self._prefilling.any():
            return
        host = self.snapshot.copy()
        end = last = host.length - 1  # the first round reads that token
        if tokens is not None:
            end = self._read[0] + _shares((last - self._read[0]) * self._prefilling, tokens)
        reading = self._prefilling & ((end > self._read[0]) | (end == last))
        target, drafter = zip(self.method.caches(), self._read, self._snapshots, strict=True)
        scored = [slot for slot in self._prompt_logprobs if reading[slot]]
        for ((model, state), read, snapshots), alone in ((target, scored), (drafter, [])):
            with backends.on(state.device), record_function("poebridge.prefill"):
                for slots in _runs(reading, alone):
                    start, read[slots] = read[slots].copy(), np.maximum(read[slots], end[slots])
                    for piece in snapshots.pieces(slots, start, read[slots].copy()):
                        if slots.start in alone:
                            self._score_prompt(slots.start, *(int(x[0]) for x in piece))
                        else:
                            model.prefill(state, slots, *piece)
        ready = np.flatnonzero(self._prefilling & (end == last))
        self._prefilling[ready] = False
        host.draft_left[ready] = (host.max_length - host.length)[ready].clip(max=self._lookahead)
        self._rounds.write(ready, host)

    def launch(self) -> None:
        """Queue one more round. `step` does so by itself."""
        host, method = self.snapshot, self.method
        length, busy = int(host.length.max()), host.active
        if method.looks_ahead:
            # The bounds that are known a round early, even if more is known now: a key changes the rounding.
            earlier = length if self._rounds else int((host.length - host.chunk_len).max())
            length = min(earlier + method.config.max_chunk, int(host.max_length.max()))
            busy = busy if self._rounds else busy | (host.chunk_len > 0)
        self._rounds.add(method.launch(host, length, int(busy.sum())))

    def warm_up(self, sequences: list[Sequence], captures: bool = True, constraints: bool = False) -> None:
        """Prefill these, and drop them. Then run and pin every graph that such sequences can need.

        With `constraints`, later ones may have a constraint too.
        """
        for sequence in sequences:
            self.admit(sequence)
        self.prefill()
        self._rounds.clear()
        if captures:
            self.method.capture_all(self.snapshot, constraints)
        self.method.is_warm = True
        self.reset(self.method.workload)

    def text(self, slot: int) -> np.ndarray:
        return self.method.state.token_ids[slot, : self.snapshot.length[slot]].to("cpu", copy=True).numpy()

    def save(self) -> list[Prefix]:
        """Copies of the cached texts, which any engine on the same models can take up."""
        prefixes = [self._held(slot).detached() for slot in sorted(self.cached)]
        prefixes = [self._with_snapshots(each, each.ids) for each in prefixes]
        self.method.wait()  # the next call may be on another stream
        return prefixes

    @property
    def _lookahead(self) -> int:
        return self.method.config.draft_policy.lookahead

    def _held(self, slot: int) -> Prefix:
        return Prefix(
            self.text(slot), *(model.save(slot, self.snapshot) for model, _ in self.method.caches())
        )

    def _with_snapshots(self, prefix: Prefix, ids: list[int] | np.ndarray, salt: str = "") -> Prefix:
        parts = zip(self._snapshots, (prefix.target, prefix.drafter), strict=True)
        return Prefix(prefix.ids, *(snapshots.added_to(saved, ids, salt) for snapshots, saved in parts))

    def _score_prompt(self, slot: int, start: int, end: int) -> None:
        scorer, sequence = self.method.scorer, self._sequences[slot]
        assert scorer is not None and sequence is not None and sequence.top_logprobs is not None
        for first in range(start, end, SCORED_ROWS):
            last = min(first + SCORED_ROWS, end)
            logits = scorer.model.prefill_logits(self.method.state, slot, first, last)
            tokens = sequence.prompt[first + 1 : last + 1]
            self._prompt_logprobs[slot] += Logprobs.of(logits, tokens, sequence.top_logprobs)

    def load(self) -> None:
        """Put the admitted sequences on the device, all at once. They stay inactive until they are read."""
        if not self._admitted:
            return
        admitted, self._admitted = self._admitted, {}
        method, host, slots = self.method, self.snapshot.copy(), list(admitted)
        sequences = [each for slot in slots if (each := self._sequences[slot])]
        host.table[:, slots] = 0
        host.chunk_len[~host.active] = 0  # so that a sequence which has left adds nothing to the next bucket
        host.length[slots] = host.draft_start[slots] = [len(each.prompt) for each in sequences]
        # A pass makes at least one token, so no earlier pass had this number, or drew its random numbers.
        host.passes[slots] = [each.resumed for each in sequences]
        host.prompt_len[slots] = host.length[slots] - host.passes[slots]
        host.max_length[slots] = [each.max_length for each in sequences]
        method.make_room(int(host.length.max()), int(host.max_length.max()))
        for slot, sequence in zip(slots, sequences, strict=True):
            method.reserve(slot, sequence.max_length)

        sources = {slot: source for slot, (source, _) in admitted.items()}
        held = {source: self._held(source) for source in sources.values() if isinstance(source, int)}
        prefixes = {
            slot: self._usable(held[source] if isinstance(source, int) else source, length, sequence)
            for (slot, (source, length)), sequence in zip(admitted.items(), sequences, strict=True)
        }
        for group in _copy_order(sources, prefixes):
            saved = [prefixes[b].target for b in group], [prefixes[b].drafter for b in group]
            for (model, _), read, parts in zip(method.caches(), self._read, saved, strict=True):
                model.admit(dict(zip(group, parts, strict=True)))
                read[group] = [each.length for each in parts]
        for (slot, (_, shared)), sequence in zip(admitted.items(), sequences, strict=True):
            for snapshots, part in zip(self._snapshots, prefixes[slot][1:], strict=True):
                snapshots.skip(slot)
                if self._is_offered[slot]:
                    snapshots.begin(slot, sequence, part, shared)
        self._reused[slots] = self._read[0, slots]
        self.reused_tokens += int(self._reused[slots].sum())
        host.previous_draft_start[slots] = self._read[1, slots]

        method.admit(slots, sequences)
        self._rounds.write(np.array(slots), host)
        self._prefilling[slots] = True

    def _usable(self, prefix: Prefix, length: int, sequence: Sequence) -> Prefix:
        """The part that leaves the sequence's tokens as they would be without it."""
        if prefix is _NO_PREFIX:
            return prefix
        ids, target, drafter = self._with_snapshots(prefix, sequence.prompt, sequence.salt).up_to(length)
        proposer = self.method.proposer
        if proposer is not None and proposer.lookahead is not None:
            _, weight, temperature, *_ = sequence.sampling
            if weight > 0 or (temperature > 0 and not self.method.workload.options.tree_size):
                drafter = drafter.up_to(0)  # its drafts have a say; windows spend uniforms on them
        if proposer is not None and proposer.model.reader is not None:  # it gets only what the target reads
            target = target.up_to(min(drafter.length, max(length - proposer.model.rereads, 0)))
            drafter = drafter.up_to(target.length)
        return Prefix(ids, target, drafter)

    def _vacate(self, slot: int, is_cached: bool) -> None:
        sequence, self._sequences[slot], self.free[slot] = self._sequences[slot], None, None
        assert sequence is not None
        del self._slots[sequence]
        self._prompt_logprobs.pop(slot, None)
        if is_cached:
            self.cached.add(slot)
            self.method.reserve(slot, int(self.snapshot.length[slot]))
        else:
            self.forget(slot)


def _follow_on_host(step: Step) -> None:
    """Work out the log-probabilities first, so that no fault can follow a constraint's advance."""
    slots = np.flatnonzero(step.after.chunk_len * step.before.active).tolist()
    sequences = {slot: sequence for slot in slots if (sequence := step.sequences[slot])}
    for slot, sequence in sequences.items():
        if sequence.top_logprobs is not None:
            assert step.outcome is not None and step.outcome.rows is not None
            step.logprobs[slot] = step.outcome.rows.logprobs(slot, step.chunk(slot), sequence.top_logprobs)
    for slot, sequence in sequences.items():
        if sequence.constraint is not None:
            sequence.constraint.advance(step.chunk(slot))


def _copy_order(sources: dict[int, Prefix | int], prefixes: dict[int, Prefix]) -> Iterator[list[int]]:
    """The slots in groups, so that none is overwritten before those that copy from it have done so.

    Where slots copy from each other, one loses its prefix: a spare copy could take gigabytes.
    """
    left = {slot: x if isinstance(x, int) and x != slot else None for slot, x in sources.items()}
    while left:
        needed = set(left.values())
        if group := [slot for slot in left if slot not in needed]:
            yield group
            left = {slot: source for slot, source in left.items() if slot in needed}
        else:
            slot = min(left, key=lambda slot: prefixes[slot].target.length)
            left[slot], prefixes[slot] = None, _NO_PREFIX


def _shares(unread: np.ndarray, tokens: int) -> np.ndarray:
    """Of so many tokens, for prompts with so many unread. The shortest go first, and so answer soonest."""
    order, shares = unread.argsort(kind="stable"), np.zeros_like(unread)
    shares[order] = np.diff(unread[order].cumsum().clip(max=tokens), prepend=0)
    return shares


def _runs(mask: np.ndarray, alone: list[int]) -> list[slice]:
    """Each stretch of neighbours that the mask marks. The slots in `alone` are stretches of their own."""
    others = mask.copy()
    others[alone] = False
    edges = np.flatnonzero(np.diff(others, prepend=False, append=False)).tolist()
    return [*map(slice, edges[::2], edges[1::2]), *(slice(slot, slot + 1) for slot in alone)]
