"""PoE-Bridge on a draft tree: the target scores the likeliest prefixes, and all candidates walk them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from poebridge_kernels.layout import TreeLayout
from poebridge_kernels.lookup.tables import Match
from poebridge_kernels.outputs import Chunks, Tree, Walk

from .busy import Bucket, spread, take
from .interfaces import EngineConfig, Models
from .lookup import Lookup
from .method import DEFAULT_RUNTIME, Method, RoundKey, Runtime
from .paths import paths_of
from .profiling import record_function
from .rounds import Outcome
from .scoring import Scored, ScoreKey
from .sequence import Processors, Sequence, Workload
from .settings import SamplingKey
from .state import Snapshot, on_host


@dataclass(frozen=True)
class TreeKey(RoundKey):
    score: ScoreKey


class Guessed(NamedTuple):
    """A round's tree, and what it was built from."""

    tree: Tree
    d: Tensor | None
    match: Match | None  # of every slot, as the lookup's tables are
    slots: Tensor | None = None  # those of the tree and `d`; see `busy`


class _Rows(NamedTuple):
    """What the target reads."""

    guessed: Guessed
    ids: Tensor
    prefix_len: Tensor


class TreeMethod(Method[TreeKey]):
    """The target reads `tree_size` rows a round, whatever K; or, if it takes no tree, the best path.

    With `shared_rows`, a round runs on the busy slots alone, and their trees shrink as they grow in number.
    """

    def __init__(self, models: Models, workload: Workload, runtime: Runtime = DEFAULT_RUNTIME) -> None:
        super().__init__(models, workload, runtime)
        config = self.config
        most = min(config.max_rows - 1, models.vocab_size) if models.scores_trees else 1
        self._max_children = max(1, most)
        self._positions = min(config.draft_depth + 1, config.draft_policy.lookahead)
        if models.has_drafter:
            self._add_drafter(models, self._positions)
        self.target = self._add_target(models)
        self.lookup = Lookup(models, config, self.backend) if config.lookup_depth else None
        self._last_chunk = 0  # the most tokens that the last round could add to a text

    @classmethod
    def config_for(cls, models: Models, workload: Workload) -> EngineConfig:
        options = workload.options
        assert options.tree_size and isinstance(options.verify_window_size, int)
        depth = min(options.tree_rows - 1, options.verify_window_size, options.max_lookahead)
        most = (options.tree_rows - 1 if models.has_drafter else depth) * models.takes_lookup
        drafted, looked_up = depth * models.has_drafter, min(options.prompt_lookup_num_tokens or 0, most)
        chunk = max(drafted, looked_up) + 1  # a walk draws once more at the deepest node
        rows = options.tree_rows if models.scores_trees else chunk
        config = EngineConfig.of(workload, workload.candidates, chunk, rows, options.draft_policy)
        looked_up = max(looked_up, int(not models.has_drafter))
        return replace(config, draft_depth=drafted, lookup_depth=looked_up, shared_rows=workload.shared_rows)

    def reset(self, workload: Workload) -> None:
        super().reset(workload)
        self._last_chunk = 0

    def admit(self, slots: list[int], sequences: list[Sequence]) -> None:
        super().admit(slots, sequences)
        if self.lookup is not None:
            self.lookup.admit(slots)

    def _round(self, key: TreeKey) -> Outcome:
        rows = self._stage(self._rows_to_read, key, part=key.draft)
        tree, _, _, slots = rows.guessed
        fetched = on_host(*tree, *([] if slots is None else [slots])) if key.sampling.constrained else None
        scored = self._stage(self._score, key, rows, part=(key.draft.bucket, key.score))
        if fetched is not None:  # a GPU runs the target meanwhile
            copies, fields = fetched(), len(tree)
            self.masks.fill(paths_of(Tree(*copies[:fields]), *copies[fields:]))
        return self._stage(self._walk, key, rows, scored, is_last=True)

    def _rows_to_read(self, key: TreeKey) -> _Rows:
        state, guessed = self.state, self._tree(key)
        tokens, slots = guessed.tree.tokens, guessed.slots
        ids = torch.where(tokens < 0, take(state.last_tokens(), slots), tokens)
        return _Rows(guessed, ids, take(state.length - 1, slots))

    def _layout(self, key: TreeKey, rows: _Rows) -> TreeLayout:
        tree, (count, size) = rows.guessed.tree, rows.ids.shape
        extent = (size, self.target.kv_start[:count], rows.prefix_len, tree.sizes, key.score.max_kv_len)
        return TreeLayout(*extent, tree, self._max_children if size > 1 else 1, slots=rows.guessed.slots)

    def _score(self, key: TreeKey, rows: _Rows) -> Scored:
        has_processors = self.workload.processors is not None
        return self.target.score(key.score, rows.ids, self._layout(key, rows), has_processors)

    def _walk(self, key: TreeKey, rows: _Rows, scored: Scored) -> Outcome:
        """From the target's logits to committed chunks."""
        state, config, chunk = self.state, self.config, self._chunk(key.draft.bucket)
        (guessed, ids, _), layout, processors = rows, self._layout(key, rows), self.workload.processors
        tree, d, _, slots = guessed
        params, stops = self.settings.params(key.sampling, slots), take(self.settings.stops, slots)
        # All of a lone candidate's draws are kept, so its uniforms can depend on their positions alone. A
        # loser's have shaped the choice of the winner, so with K > 1 each round needs new ones.
        passes = self.no_passes
        if config.candidates > 1:
            passes = torch.where(self.settings.is_lone, passes, state.passes)
        u = self._uniforms(passes, chunk, slots)

        def walk(steps: int = chunk) -> tuple[Tensor, Walk]:
            a, uniforms = self.target.penalise(key.score, ids, layout, scored.logits), u.draft[..., :steps]
            with record_function("poebridge.walk"):  # and weigh
                return a, self.backend.walk(
                    a[:, :0] if d is None else d, a, tree, uniforms.contiguous(), stops, params
                )

        if processors is not None and processors.in_order:
            a, walked = self._walk_in_order(walk, processors, tree, ids, scored.logits)
        else:
            a, walked = walk()
            # A processor takes one call for each node, so only the nodes that a walk visits get one. That can
            # change the walk, so it is repeated, with the same uniforms, until it meets no raw row.
            processed: set[tuple[int, int]] = set()
            while processors is not None and processors(state, ids, scored.logits, walked.paths, processed):
                a, walked = walk()
        with record_function("poebridge.select"):
            winners = self.backend.select(walked.log_weights, u.select)

        ends_pass = torch.ones_like(walked.lengths, dtype=torch.bool)
        chunks = Chunks(walked.tokens, walked.lengths, ends_pass, walked.log_weights, walked.broken)
        chunks = spread(chunks, slots, config.slots)
        self._commit(spread(winners, slots, config.slots), chunks)
        paths = walked.paths.take_along_dim(winners[:, None, None], 1)[:, 0]
        kept = self.target.accept(scored, a, layout, paths)
        self._recycle(guessed, a, paths)
        return Outcome(chunks, rows=kept)

    def _walk_in_order(
        self,
        walk: Callable[[int], tuple[Tensor, Walk]],
        processors: Processors,
        tree: Tree,
        ids: Tensor,
        logits: Tensor,
    ) -> tuple[Tensor, Walk]:
        """One depth at a time, in lockstep, so that the processors get exactly generate()'s calls.

        A lone candidate visits only the nodes that it keeps. The round ends when any leaves its tree.
        """
        active, processed = self.state.active[:, None], set[tuple[int, int]]()
        paths = torch.where(active, 0, -1)
        while True:
            processors(self.state, ids, logits, paths[:, None], processed)
            a, walked = walk(paths.shape[1])
            drawn = walked.tokens[:, 0]
            held, child = ((tree.parents == paths[:, -1:]) & (tree.tokens == drawn[:, -1:])).max(
                1, keepdim=True
            )
            if not held[active].all() or processors.stop_after(self.state, drawn):
                return a, walked
            paths = torch.cat([paths, torch.where(active, child, -1)], 1)

    def _tree(self, key: TreeKey) -> Guessed:
        whole, bucket = self.state, key.draft.bucket
        state, rows, children = whole.busiest(bucket.slots), bucket.rows, self._max_children
        limits = (whole.max_length - whole.length).clamp(max=self._chunk(bucket)) * whole.active
        slots, match = state.slots, None if self.lookup is None else self.lookup.match(whole, limits)
        if self.proposer is None:
            assert self.lookup is not None and match is not None
            with record_function("poebridge.build_tree"):
                tree = self.lookup.tree(match, rows, children > 1, limits)
                return Guessed(take(tree, slots), None, match, slots)
        d, expanded = self.proposer.drafted(key.draft)
        with record_function("poebridge.build_tree"):
            children = min(children, max(1, rows - 1))
            limits, stops = take(limits, slots), take(self.settings.stops, slots)
            drafts = self.proposer.wanted(state) if key.draft.is_outgrown else None
            if drafts is not None:  # a text that is too long for the drafter gets a root alone, with no `d`
                limits = torch.where(drafts, limits, limits.clamp(max=1))
            tree = self.backend.build_tree(d, rows, children, limits, stops, expanded, take(match, slots))
            if drafts is not None:
                tree = tree._replace(draft_rows=torch.where(drafts[:, None], tree.draft_rows, d.shape[1]))
        return Guessed(tree, d, match, slots)

    def _recycle(self, guessed: Guessed, a: Tensor, paths: Tensor) -> None:
        if self.lookup is not None and guessed.match is not None:
            self.lookup.recycle(a, guessed.tree, guessed.match, paths, guessed.slots)

    def _chunk(self, bucket: Bucket) -> int:
        """The most tokens that such a round adds to a text."""
        return min(self.config.max_chunk, bucket.rows)

    def _choose_key(self, host: Snapshot, sampling: SamplingKey, length: int, busy: int) -> TreeKey:
        bucket = next(each for each in self.buckets if each.slots >= busy)
        follows_longer, self._last_chunk = self._last_chunk > self._chunk(bucket), self._chunk(bucket)
        return self._key(sampling, length, bucket, follows_longer)

    def _keys(self, sampling: SamplingKey, length: int) -> list[TreeKey]:
        # Those with the most rows come first, so that the others fit into the memory of their graphs.
        return [self._key(sampling, length, each, x) for each in self.buckets[::-1] for x in (True, False)]

    def _key(self, sampling: SamplingKey, length: int, bucket: Bucket, follows_longer: bool) -> TreeKey:
        """After a round of larger trees, the drafter has longer chunks to read than this round makes."""
        score = self._score_key(sampling, length, self.config.max_rows)
        draft = self._draft_key(min(self._positions, bucket.rows), length, bucket)
        if len(self.buckets) > 1 and self.proposer is not None:
            # With the target's bound, the drafter adds no graphs of its own as the texts grow.
            draft = replace(draft, max_kv_len=max(draft.max_kv_len, score.max_kv_len))
            if self.proposer.model.reads_gains:
                draft = replace(
                    draft, max_gain=self.config.max_chunk if follows_longer else self._chunk(bucket)
                )
        return TreeKey(sampling, draft, score)
