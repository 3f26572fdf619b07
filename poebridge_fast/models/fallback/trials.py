"""Two short trial runs that back the tables: what we would compute, against what the model itself does."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from poebridge_kernels.layout import Layout, WindowLayout

from ... import backends, compat
from ...backends import pytorch
from ..decoder.cache import Room
from ..decoder.layers import Weights
from ..decoder.native_decoder import decoder_for
from ..families import borrowing
from ..families.borrowing import device_of
from . import abilities
from .forward_target import ForwardPasses

PROMPT, STEPS = 4, 4  # tokens
# A row's error, as a share of its spread. In bfloat16, rounding alone gives SmolLM2 0.07 and GPT-2 0.11.
TIGHT, LOOSE = 1e-3, 0.2
NUDGE = 4  # units in the last place


def decoder_differs(model: Any, causal: bool) -> bool:
    """Whether our decoder's logits for a few tokens are not those of the model's `forward`.

    Sharp attention or close experts can blow rounding up. If a nudge of the embedding changes our own logits
    as much, then only the first row counts, which attends to nothing else.
    """
    if _has_no_weights(model):
        return False
    with _undisturbed(model), _without_kernel_advice():
        weights, ids = borrowing.borrow(model), _some_ids(model, PROMPT + STEPS)
        ours, like = _our_logits(weights, ids, causal), weights.norm.weight
        mask = None if causal else like.new_zeros(1, 1, ids.shape[1], ids.shape[1])
        # Through the class, so that a forward under torch.compile is not compiled for this.
        theirs = (
            type(model).forward(model, ids, attention_mask=mask, use_cache=False, return_dict=True).logits[0]
        )
        if not _differ(model, ours, theirs):
            return False
        nudge = 1 + NUDGE * torch.finfo(like.dtype).eps * (-1) ** torch.arange(len(like), device=like.device)
        tokens = weights.tokens._replace(embed=lambda *given: weights.tokens.embed(*given) * nudge)
        is_sensitive = causal and _differ(
            model, _our_logits(replace(weights, tokens=tokens), ids, causal), ours
        )
        return not is_sensitive or _differ(model, ours[:1], theirs[:1])


def _our_logits(weights: Weights, ids: Tensor, causal: bool) -> Tensor:
    rows, zero = ids.shape[1], ids.new_zeros(1)
    extent = (rows, zero, zero, zero + rows, rows)
    decoder = decoder_for(weights, backends.eager(ids.device), Room(1, rows + 1))
    return decoder.logits(
        decoder.hidden(ids, WindowLayout(*extent, rows) if causal else Layout(*extent), pytorch.attend)
    )[0]


def passes_differ(model: Any) -> bool:
    """Whether several rows in one pass, after a rollback, fail to give the logits of `generate()`'s steps."""
    if _has_no_weights(model):
        return False
    own = {name: compat.GENERATION_DEFAULTS.get(name) for name in model.generation_config.to_diff_dict()}
    settings = {name: value for name, value in own.items() if name in compat.GENERATION_SETTINGS}
    settings.update(max_new_tokens=STEPS, use_cache=True, output_logits=True, return_dict_in_generate=True)
    settings.update(eos_token_id=None, pad_token_id=0)
    with _undisturbed(model):
        prompt, passes = _some_ids(model, PROMPT), ForwardPasses(model)
        try:
            theirs = type(model).generate(
                model, input_ids=prompt, attention_mask=torch.ones_like(prompt), **settings
            )
            ids, cache = theirs.sequences[:, :-1], passes.new_cache()
            if cache is not None:
                passes(torch.cat([ids[:, : PROMPT - 1], prompt[:, :2]], 1), cache, 1)
                cache.crop(-2)
                ids = ids[:, PROMPT - 1 :]
            return _differ(model, passes(ids, cache, STEPS)[0], torch.cat(theirs.logits))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # if it is generate() that fails, its own steps will raise this again
            return True


def _has_no_weights(model: Any) -> bool:
    """An offloaded model's are on the meta device too."""
    return next(model.parameters()).is_meta and not compat.has_device_map_hook(model)


@contextmanager
def _undisturbed(model: Any) -> Iterator[None]:
    """In the model's own precision, on its own device, and leaving the random generators as they are."""
    device = device_of(model)
    # Only dropout draws from them. Putting them back would also undo the seeds that other threads drew.
    draws = any(module.training for module in model.modules())
    generators = torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=draws)
    with backends.on(device), torch.no_grad(), torch.autocast(device.type, enabled=False), generators:
        yield


@contextmanager
def _without_kernel_advice() -> Iterator[None]:
    """transformers warns that its own delta rule is slow, which users would take to be about ours."""
    logger, nothing = logging.getLogger("transformers.integrations.hub_kernels"), logging.Filter("nothing")
    logger.addFilter(nothing)
    try:
        yield
    finally:
        logger.removeFilter(nothing)


def _some_ids(model: Any, count: int) -> Tensor:
    """From the middle of the vocabulary: special tokens lie at its ends."""
    size = abilities.base_of(model).config.get_text_config().vocab_size
    return torch.linspace(size / 8, size / 2, count, device=device_of(model)).long()[None]


def _differ(model: Any, ours: Tensor, theirs: Tensor) -> bool:
    """By the median row, since rounding can send a single one to other experts."""
    ours, theirs = ours.float(), theirs.float()
    sound = theirs.isfinite() & ours.isfinite()  # broken logits are reported when a token needs them
    error, theirs = torch.where(sound, ours - theirs, 0), torch.where(sound, theirs, 0)
    # A shift of a whole row changes no probability.
    distance, spread = ((x - x.mean(-1, keepdim=True)).norm(dim=-1) for x in (error, theirs))
    wide = all(p.dtype in (torch.float32, torch.float64) for p in model.parameters())
    tolerance = TIGHT if wide and not ours.is_cuda else LOOSE  # a GPU may multiply float32 as TF32
    return bool((distance - tolerance * spread).median() > 0)
