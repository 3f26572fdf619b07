"""PoE-Bridge on a draft tree: the target scores the likeliest prefixes, and all candidates walk them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.profiler import record_function

from poebridge_kernels.layout import TreeLayout
from poebridge_kernels.outputs import Chunks, Tree, Walk

from .interfaces import EngineConfig, Models
from .method import DEFAULT_RUNTIME, Method, RoundKey, Runtime
from .rounds import Outcome
from .scoring import ScoreKey
from .sequence import Processors, Workload
from .settings import SamplingKey


@dataclass(frozen=True)
class TreeKey(RoundKey):
    score: ScoreKey


class TreeMethod(Method[TreeKey]):
    """The target reads `tree_size` rows a round, whatever K; or, if it takes no tree, the best path."""

    def __init__(self, models: Models, workload: Workload, runtime: Runtime = DEFAULT_RUNTIME) -> None:
        super().__init__(models, workload, runtime)
        config = self.config
        most = min(config.max_rows - 1, models.vocab_size) if models.scores_trees else 1
        self._max_children = max(1, most)
        positions = min(config.max_chunk, config.draft_policy.lookahead)
        self.drafter = self._add_drafter(models, positions)
        self.target = self._add_target(models)
        self._no_passes = torch.full_like(self.state.length, -1)

    @classmethod
    def config_for(cls, models: Models, workload: Workload) -> EngineConfig:
        options = workload.options
        assert options.tree_size and isinstance(options.verify_window_size, int)
        depth = min(options.tree_rows - 1, options.verify_window_size, options.max_lookahead)
        rows = options.tree_rows if models.scores_trees else depth + 1
        # A walk draws once more at the deepest node.
        return EngineConfig.of(workload, workload.candidates, depth + 1, rows, options.draft_policy)

    def _round(self, key: TreeKey) -> Outcome:
        state, config, params = self.state, self.config, self.settings.params(key.sampling)
        d, tree = self._tree(key)
        # All of a lone candidate's draws are kept, so its uniforms can depend on their positions alone. A
        # loser's have shaped the choice of the winner, so with K > 1 each round needs new ones.
        passes = self._no_passes
        if config.candidates > 1:
            passes = torch.where(self.settings.is_lone, passes, state.passes)
        u = self._uniforms(passes, config.max_chunk)

        ids = torch.where(tree.tokens < 0, state.last_tokens(), tree.tokens)
        layout = TreeLayout(
            ids.shape[1],
            self.target.kv_start,
            state.length - 1,
            tree.sizes,
            key.score.max_kv_len,
            tree,
            self._max_children if ids.shape[1] > 1 else 1,
        )
        processors = self.workload.processors
        scored = self.target.score(key.score, ids, layout, processors is not None)

        def walk(steps: int = config.max_chunk) -> tuple[Tensor, Walk]:
            a, uniforms = self.target.penalise(key.score, ids, layout, scored.logits), u.draft[..., :steps]
            with record_function("poebridge.walk"):  # and weigh
                return a, self.backend.walk(d, a, tree, uniforms.contiguous(), self.settings.stops, params)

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
        self._commit(winners, chunks)
        paths = walked.paths.take_along_dim(winners[:, None, None], 1)[:, 0]
        self.target.accept(layout, paths)
        return Outcome(chunks, rows=scored.rows(a, paths))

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

    def _tree(self, key: TreeKey) -> tuple[Tensor, Tree]:
        """The drafter's logits, and the round's tree."""
        state, config, (d, expanded) = self.state, self.config, self.drafter.drafted(key.draft)
        with record_function("poebridge.build_tree"):
            limits = (state.max_length - state.length).clamp(max=config.max_chunk) * state.active
            drafts = self.drafter.wanted(state) if key.draft.is_outgrown else None
            if drafts is not None:  # a text that is too long for the drafter gets a root alone, with no `d`
                limits = torch.where(drafts, limits, limits.clamp(max=1))
            tree = self.backend.build_tree(
                d, config.max_rows, self._max_children, limits, self.settings.stops, expanded
            )
            if drafts is not None:
                tree = tree._replace(draft_rows=torch.where(drafts[:, None], tree.draft_rows, d.shape[1]))
        return d, tree

    def _keys(self, sampling: SamplingKey, length: int) -> list[TreeKey]:
        score = self._score_key(sampling, length, self.config.max_rows)
        return [TreeKey(sampling, self._draft_key(self.drafter.max_positions, length), score)]
