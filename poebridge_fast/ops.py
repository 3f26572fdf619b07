"""A round's sampling on plain tensors, for people with a decoding loop of their own.

With windows it is `draft`, `verify` and `select`. On a tree it is `build_tree`, `walk` and `select`.

The ops are pure: uniforms come in as arguments (float32 or float64, in [0, 1)). On the Triton backend they
read nothing back to the host, so a CUDA graph can hold them. Logits are float32, bfloat16 or float16, with
any row strides; for padded rows pass `logits[..., :vocabulary]`.

Shapes: B sequences, K candidates, W window positions, R drafter rows, N tree rows, V tokens.

>>> import torch
>>> from poebridge_fast import ops
>>> B, K, W, V = 1, 4, 32, 1000
>>> sampling = ops.Sampling([0.2, 0.367, 0.533, 0.7], mixture_weight=0.3, top_p=0.95)
>>> d = torch.randn(B, W, V)  # your drafter's logits
>>> drafted = ops.draft(d, torch.rand(B, K, W), sampling)
>>> a = torch.randn(B, K, W, V)  # your target's logits for those drafts
>>> verdict = ops.verify(d, a, drafted, torch.rand(B, K, W), torch.rand(B, K), sampling)
>>> winner = ops.select(verdict.log_weights, torch.rand(B))[0]
>>> chunk = verdict.tokens[0, winner, : verdict.lengths[0, winner]]

A tree's rows are in depth-first order. Row 0 is the root, so feed the target your last token there. Row i has
the position `depths[i]`, and sees row j if `j <= i < ends[j]`. Rows from `sizes` on are padding.

>>> tree = ops.build_tree(d, 128)  # .tokens, .parents, .depths, .ends, .sizes
>>> a = torch.randn(B, 128, V)  # your target's logits for those rows
>>> walk = ops.walk(d, a, tree, torch.rand(B, K, W + 1), sampling)
>>> winner = ops.select(walk.log_weights, torch.rand(B))[0]
>>> length = walk.lengths[0, winner]
>>> chunk, rows_to_keep = walk.tokens[0, winner, :length], walk.paths[0, winner, :length]

An op cannot raise on bad logits without reading from the device, so check `verdict.broken` or `walk.broken`.
Results also hold each token's `log_b` and `log_p`; `poebridge_kernels.outputs` gives their shapes. V may be
up to 2^24, and rows load fastest if their stride is a multiple of 16.

Results equal those of the float64 `reference`, except where a uniform or a top-p cut lies within 2e-5 of a
boundary in probability. Log-probabilities agree to 1e-4, and so do the min-p cut and a tree's scores. The
bridge's logit is rounded to float32, which adds up to `2^-22 * |logit| / t` to both tolerances.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from poebridge_kernels.layout import RowStats, SamplingParams
from poebridge_kernels.outputs import Draft, Tree, Verdict, Walk

from . import backends, checks, config
from .backends import params

__all__ = ["Draft", "Sampling", "Tree", "Verdict", "Walk", "build_tree", "draft", "select", "verify", "walk"]

_LOGITS = (torch.float32, torch.bfloat16, torch.float16)
_UNIFORMS = (torch.float32, torch.float64)


class Sampling:
    """Sampling settings, kept on the device. Make one ahead of the loop; a temperature of 0 is greedy."""

    def __init__(
        self,
        temperatures: Sequence[float],  # one for each candidate
        *,
        temperature: float | None = None,  # the target's; by default the first candidate's
        mixture_weight: float = config.Options.mixture_weight,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        device: torch.device | str = "cpu",
        lacking: Sequence[int] = (),  # ids that the drafter lacks; where the target wants one, w is 0
    ) -> None:
        if len(temperatures) == 0:
            raise ValueError("temperatures must hold one value for each candidate, but is empty")
        for value in temperatures:
            checks.number("temperatures", value, 0)
        temperature = temperatures[0] if temperature is None else temperature
        config.check_settings(
            temperature=temperature, mixture_weight=mixture_weight, top_k=top_k, top_p=top_p, min_p=min_p
        )
        checks.token_ids("lacking", lacking, alone=False)
        self._lacking = ids = sorted(checks.plain(lacking)) if mixture_weight > 0 else []
        settings = params.Sampling(temperatures, mixture_weight, temperature, top_k, top_p, min_p)
        self._params, self._candidates = params.sampling_params([settings], device, ids), len(temperatures)

    def _params_for(self, batch: int, vocab: int) -> SamplingParams:
        if self._lacking and not (self._lacking[0] >= 0 and self._lacking[-1] < vocab):
            raise ValueError(f"lacking must hold ids from 0 to {vocab - 1}, as the logits do")
        temperatures, settings = (x.expand(batch, -1).contiguous() for x in self._params[:2])
        return self._params._replace(temperatures=temperatures, settings=settings)


def draft(draft_logits: Tensor, uniforms: Tensor, sampling: Sampling, *, backend: str = "auto") -> Draft:
    """Draw K tempered tokens at each position: draft_logits [B, W, V], uniforms [B, K, W]."""
    device = _device_of(sampling)
    draft_logits = _logits("draft_logits", draft_logits, (None, None, None), device)
    batch, window, vocab = draft_logits.shape
    uniforms = _checked("uniforms", uniforms, (batch, sampling._candidates, window), _UNIFORMS, device)
    with backends.on(device):
        return backends.choose(backend, device).draft(
            draft_logits, uniforms, sampling._params_for(batch, vocab)
        )


def verify(
    draft_logits: Tensor,  # [B, W, V]
    target_logits: Tensor,  # [B, K, W, V]: row i follows the candidate's first i drafts
    drafted: Draft,  # from `draft`, with the same draft_logits and sampling
    accept_uniforms: Tensor,  # [B, K, W]
    correct_uniforms: Tensor,  # [B, K]
    sampling: Sampling,
    *,
    limits: Tensor | None = None,  # [B] int64: the most tokens a chunk may hold
    stops: Tensor | None = None,  # [V] bool: tokens that end a chunk
    backend: str = "auto",
) -> Verdict:
    """Bridge, accept, correct and weigh every candidate. Check `broken` before using the tokens."""
    device = _device_of(sampling)
    draft_logits = _logits("draft_logits", draft_logits, (None, None, None), device)
    batch, window, vocab = draft_logits.shape
    shape = (batch, sampling._candidates, window)
    if not isinstance(drafted, Draft):
        raise TypeError(f"drafted must be the result of ops.draft, not {type(drafted).__name__}")
    target_logits = _logits("target_logits", target_logits, (*shape, vocab), device)
    drafted = Draft(
        _checked("drafted.tokens", drafted.tokens, shape, (torch.int64,), device),
        _checked("drafted.log_q", drafted.log_q, shape, (torch.float32,), device),
        _checked("drafted.rows", drafted.rows, (*shape, len(RowStats._fields)), (torch.float32,), device),
    )
    with backends.on(device):
        return backends.choose(backend, device).verify(
            draft_logits,
            target_logits,
            drafted,
            _checked("accept_uniforms", accept_uniforms, shape, _UNIFORMS, device),
            _checked("correct_uniforms", correct_uniforms, shape[:2], _UNIFORMS, device),
            _limits(limits, batch, window, device),
            _stops(stops, batch, vocab, device),
            sampling._params_for(batch, vocab),
        )


def build_tree(
    draft_logits: Tensor,  # [B, R, V]
    tree_size: int,  # N, the root included
    *,
    limits: Tensor | None = None,  # [B] int64: the most tokens a chunk may hold, so nodes lie less deep
    stops: Tensor | None = None,  # [V] bool: tokens that end a chunk, and so get no node
    max_children: int | None = None,  # 1 gives the best path alone
    backend: str = "auto",
) -> Tree:
    """The root and up to N - 1 prefixes: those with the highest sum of log softmax(draft_logits)."""
    draft_logits = _logits("draft_logits", draft_logits, (None, None, None), None)
    (batch, positions, vocab), device = draft_logits.shape, draft_logits.device
    checks.integer("tree_size", tree_size, 1, config.MAX_TREE_SIZE)
    if max_children is not None:
        checks.integer("max_children", max_children, 1)
    children = max(1, min(tree_size - 1, vocab, max_children or vocab))
    limits, stops = _limits(limits, batch, positions + 1, device), _stops(stops, batch, vocab, device)
    with backends.on(device):
        return backends.choose(backend, device).build_tree(
            draft_logits, int(tree_size), int(children), limits, stops
        )


def walk(
    draft_logits: Tensor,  # [B, R, V]; at depth R the drafter drops out
    target_logits: Tensor,  # [B, N, V]: row n follows node n
    tree: Tree,  # from `build_tree`, with the same draft_logits
    uniforms: Tensor,  # [B, K, C]: one for each token of a chunk. min(R + 1, N) are always enough
    sampling: Sampling,
    *,
    stops: Tensor | None = None,  # [V] bool: tokens that end a chunk
    backend: str = "auto",
) -> Walk:
    """Walk and weigh every candidate. Check `broken` before using the tokens."""
    device = _device_of(sampling)
    draft_logits = _logits("draft_logits", draft_logits, (None, None, None), device)
    batch, positions, vocab = draft_logits.shape
    if not isinstance(tree, Tree):
        raise TypeError(f"tree must be the result of ops.build_tree, not {type(tree).__name__}")
    tokens = _checked("tree.tokens", tree.tokens, (batch, None), (torch.int64,), device)
    tree = Tree(
        tokens,
        _checked("tree.parents", tree.parents, tokens.shape, (torch.int64,), device),
        _checked("tree.depths", tree.depths, tokens.shape, (torch.int64,), device),
        _checked("tree.ends", tree.ends, tokens.shape, (torch.int64,), device),
        _checked("tree.sizes", tree.sizes, (batch,), (torch.int64,), device),
        _checked("tree.broken", tree.broken, (batch, positions), (torch.bool,), device),
        _checked("tree.draft_rows", tree.draft_rows, tokens.shape, (torch.int64,), device),
    )
    target_logits = _logits("target_logits", target_logits, (*tokens.shape, vocab), device)
    uniforms = _checked("uniforms", uniforms, (batch, sampling._candidates, None), _UNIFORMS, device)
    if uniforms.shape[-1] > config.MAX_TREE_SIZE:
        raise ValueError(
            f"uniforms has {uniforms.shape[-1]} for each candidate; "
            f"no chunk is longer than {config.MAX_TREE_SIZE}"
        )
    with backends.on(device):
        return backends.choose(backend, device).walk(
            draft_logits,
            target_logits,
            tree,
            uniforms,
            _stops(stops, batch, vocab, device),
            sampling._params_for(batch, vocab),
        )


def select(log_weights: Tensor, uniforms: Tensor, *, backend: str = "auto") -> Tensor:
    """Draw a winner [B] in proportion to exp(log_weights [B, K]); candidate 0 where all weights are zero."""
    log_weights = _checked("log_weights", log_weights, (None, None), (torch.float32,), None)
    device = log_weights.device
    uniforms = _checked("uniforms", uniforms, log_weights.shape[:1], _UNIFORMS, device)
    with backends.on(device):
        return backends.choose(backend, device).select(log_weights, uniforms)


def _device_of(sampling: Sampling) -> torch.device:
    if not isinstance(sampling, Sampling):
        raise TypeError(f"sampling must be an ops.Sampling, not {type(sampling).__name__}")
    return sampling._params.settings.device


def _limits(limits: Tensor | None, batch: int, default: int, device: torch.device) -> Tensor:
    if limits is None:
        return torch.full((batch,), default, device=device)
    return _checked("limits", limits, (batch,), (torch.int64,), device)


def _stops(stops: Tensor | None, batch: int, vocab: int, device: torch.device) -> Tensor:
    if stops is None:
        return torch.zeros(batch, vocab, dtype=torch.bool, device=device)
    return _checked("stops", stops, (vocab,), (torch.bool,), device).expand(batch, -1).contiguous()


def _checked(
    name: str,
    x: Tensor,
    shape: Sequence[int | None],
    dtypes: Sequence[torch.dtype],
    device: torch.device | None,
) -> Tensor:
    return _checked_with_any_strides(name, x, shape, dtypes, device).contiguous()


def _checked_with_any_strides(
    name: str,
    x: Tensor,
    shape: Sequence[int | None],
    dtypes: Sequence[torch.dtype],
    device: torch.device | None,
) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {x.dtype}")
    if x.ndim != len(shape) or any(
        n == 0 or want not in (None, n) for n, want in zip(x.shape, shape, strict=True)
    ):
        wanted = ", ".join("1 or more" if n is None else str(n) for n in shape)
        raise ValueError(f"{name} must have shape [{wanted}], not {list(x.shape)}")
    if device is not None and x.device != device:
        raise ValueError(f"{name} is on {x.device}, but the other arguments are on {device}")
    return x.detach() if x.requires_grad else x


def _logits(name: str, x: Tensor, shape: Sequence[int | None], device: torch.device | None) -> Tensor:
    x = _checked_with_any_strides(name, x, shape, _LOGITS, device)
    if x.shape[-1] > config.MAX_VOCABULARY:
        raise ValueError(f"{name} has {x.shape[-1]} tokens in a row; the limit is {config.MAX_VOCABULARY}")
    return x if x.stride(-1) == 1 else x.contiguous()
