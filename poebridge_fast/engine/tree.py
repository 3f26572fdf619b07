"""PoE-Bridge on a draft tree: the target scores the likeliest prefixes, and all candidates walk them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.profiler import record_function

from poebridge_kernels.layout import TreeLayout
from poebridge_kernels.outputs import Chunks, Tree, Walk

from .engine import DEFAULT_RUNTIME, Engine, RoundKey, Runtime
from .interfaces import EngineConfig, Models
from .request import Request
from .rounds import Outcome
from .runners import ScoreKey


@dataclass(frozen=True)
class TreeKey(RoundKey):
    score: ScoreKey


class TreeEngine(Engine[TreeKey]):
    """The target reads `tree_size` rows a round, whatever K; or, if it takes no tree, the best path."""

    def __init__(self, models: Models, request: Request, runtime: Runtime = DEFAULT_RUNTIME) -> None:
        super().__init__(models, request, runtime)
        config = self.config
        most = min(config.max_rows - 1, models.head.size) if models.scores_trees else 1
        self._max_children = max(1, most)
        positions = min(config.max_chunk, config.draft_policy.lookahead)
        self.drafter = self._add_drafter(models, runtime, positions)
        self.target = self._add_target(models)

    @classmethod
    def config_for(cls, models: Models, request: Request) -> EngineConfig:
        options = request.options
        assert options.tree_size and isinstance(options.verify_window_size, int)
        depth = min(options.tree_rows - 1, options.verify_window_size, options.max_lookahead)
        rows = options.tree_rows if models.scores_trees else depth + 1
        # A walk draws once more at the deepest node.
        return EngineConfig.of(request, len(request.temperatures), depth + 1, rows, options.draft_policy)

    def _round(self, key: TreeKey) -> Outcome:
        state, config, params = self.state, self.config, self._params_for(key)
        d, tree = self._tree(key)
        # All of a lone candidate's draws are kept, so its uniforms can depend on their positions alone. A
        # loser's have shaped the choice of the winner, so with K > 1 each round needs new ones.
        u = self._uniforms(state.passes if config.candidates > 1 else None, config.max_chunk)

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
        scored, processors = self.target.score(key.score, ids, layout, self.request), self.request.processors

        def walk() -> tuple[Tensor, Walk]:
            a = self.target.penalise(key.score, ids, layout, scored.logits)
            with record_function("poebridge.walk"):  # and weigh
                return a, self.backend.walk(d, a, tree, u.draft, self._stops, params)

        a, walked = walk()
        if processors is not None:
            # A processor takes one call for each node, so only the nodes that a walk visits get one. That can
            # change the walk, so it is repeated, with the same uniforms, until it meets no raw row.
            processed: set[tuple[int, int]] = set()
            while processors(state, ids, scored.logits, walked.paths, processed):
                a, walked = walk()
        with record_function("poebridge.select"):
            winners = self.backend.select(walked.log_weights, u.select)

        ends_pass = torch.ones_like(walked.lengths, dtype=torch.bool)
        chunks = Chunks(walked.tokens, walked.lengths, ends_pass, walked.log_weights, walked.broken)
        self._commit(winners, chunks)
        paths = walked.paths.take_along_dim(winners[:, None, None], 1)[:, 0]
        self.target.accept(layout, paths)
        return Outcome(chunks, rows=scored.rows(a, paths))

    def _tree(self, key: TreeKey) -> tuple[Tensor, Tree]:
        """The drafter's logits, and the round's tree."""
        state, config, d = self.state, self.config, self.drafter.logits(key.draft)
        with record_function("poebridge.build_tree"):
            limits = (state.max_length - state.length).clamp(max=config.max_chunk) * state.active
            return d, self.backend.build_tree(
                d, config.max_rows, self._max_children, limits, self._stops, self.drafter.expanded
            )

    def _keys(self, length: int) -> list[TreeKey]:
        score = self.target.key(length, self.config.max_rows)
        return [TreeKey(self._sampling_key, self._draft_key(self.drafter.max_positions, length), score)]
