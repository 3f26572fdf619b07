"""Which way a model runs. That is decided once, and again whenever something that decided it has changed.

A model gets our decoder if it is a stock model of a family in `families`, on one device, in float32,
bfloat16 or float16, or quantised by `load_target`. The decoder borrows its weights, and leaves it as it was.

- Every module, function and config field must be one that its `Family` describes. That rules out hooks,
  adapters, patches, "dynamic" rotary scaling, capped attention and bidirectional attention. The hub kernels
  that transformers itself picks are fine.
- Its logits for eight tokens must match those of its own `forward`, within the bounds in `trials`. That
  catches a gross patch which the first check cannot see, such as one to PyTorch itself.
- With "longrope", a call gets the decoder if its prompt and budget stay within the length at which the
  frequencies switch, or if every prompt is past it. A drafter keeps the short frequencies throughout.
- A sliding layer reads only its window. Its cache keeps the whole text, except in Gemma 4.

Any other target runs through its own `forward`, after a trial against four steps of generate(). It takes
generate()'s own steps instead if that trial fails, or if:

- its cache cannot be rolled back, as in recurrent and hybrid models (Qwen3-Next, Mamba, Jamba,
  LFM2), DeepSeek-V3.2, learned prompts and activated LoRA. As a drafter, it rereads its text at every step;
- the text can pass a length at which its rotary scaling changes, or at which its cache drops tokens that its
  mask would see;
- it has a PEFT adapter of a kind that `edits` does not list, or the call has `adapter_names`;
- it has `is_causal=False`, or a Mamba layer with a `time_step_limit`;
- it has the user's own hooks, patches or module classes, or its own code from the hub. Those may treat a
  token by its place in a pass, so they get no trial either. The libraries in `edits` treat all tokens alike.

Each slower way brings one warning, with its cause and any remedy. On a CPU, merely being of another family
brings none, because that has no remedy. Sampling stays on our kernels in every case.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from ... import compat
from ..families import borrowing
from . import abilities, coverage, edits, trials


@dataclass(frozen=True)
class Route:
    """Each string is the reason for a slower way, or None."""

    own_forward: str | None = None  # our decoder cannot stand in for the model
    best_path: str | None = None  # nor can its forward score a tree that branches
    one_token: str | None = None  # nor any draft: it must take generate()'s own steps
    switches: tuple[abilities.Switch, ...] = ()  # where a long text forces those steps


class Reading(NamedTuple):
    route: Route
    borrowed: Any  # changes with anything that an engine holds of the model
    state: Any  # changes with anything that the route was decided from


_readings: weakref.WeakKeyDictionary[Any, dict[bool, Reading]] = weakref.WeakKeyDictionary()  # by `is_target`


def read(model: Any, is_target: bool = True, causal: bool = True) -> Reading:
    """Every call does this, so it walks the modules only once. A masked drafter is not `causal`."""
    modules, states = compat.module_states(model)
    classes = list(map(type, modules))
    weights = places(compat.parameters(states))
    weights += [x.data_ptr() for x in compat.buffers(states, "layer_scalar")]
    settings = [_plain(each[name]) for each in states for name in each.keys() & coverage.SETTINGS]
    state = (
        (causal, classes, weights, [each["training"] for each in states]),
        (compat.hook_ids(modules), compat.global_forward_hooks()),
        [(i, id(each["forward"])) for i, each in enumerate(states) if "forward" in each],
        [id(getattr(each, "forward", None)) for each in dict.fromkeys(classes)],
        list(map(id, coverage.called_functions(model).values())),
        settings,
        repr(vars(model.config.get_text_config())),
    )
    last = _readings.setdefault(model, {}).get(is_target)
    route = last.route if last is not None and last.state == state else _decide(model, is_target, causal)
    if route.own_forward is None:
        borrowed: Any = (weights, settings, borrowing.constants(model))
    else:  # no weights, which offloading moves
        borrowed = (borrowing.device_of(model), next(model.parameters()).dtype)
    reading = _readings[model][is_target] = Reading(route, borrowed, state)
    return reading


def places(weights: Iterable[Any]) -> list[Any]:
    """Changes when one is replaced or moved. A change in place needs no entry: graphs read it as it is."""
    return [
        (p.data_ptr(), p.dtype, p.shape, p.is_contiguous()) if type(p) is nn.Parameter else type(p)
        for p in weights
    ]


def forget(model: Any) -> None:
    _readings.pop(model, None)


def _plain(setting: Any) -> Any:
    """Other families keep tensors under these names, which cannot be compared."""
    return setting if setting is None or isinstance(setting, int | float | str) else id(setting)


def _decide(model: Any, is_target: bool, causal: bool) -> Route:
    reason = coverage.unsupported_reason(model, causal)
    if is_target and (edit := edits.unknown_edit(model)) is not None:  # it gets no trial pass either
        return Route(reason or edit, edit, f"{edit}, which may treat a token by its place in a pass")
    if reason is None and trials.decoder_differs(model, causal):
        reason = (
            "its logits differ from the decoder's, so something that it calls is patched; undo that patch"
        )
        if is_target:
            return Route(reason, reason, reason)
    if not causal:
        return Route(reason)
    if reason is None:
        return Route(switches=abilities.switches(model))
    one_token = abilities.no_draft_reason(model)
    if one_token is None and is_target and abilities.cache_argument(model) is None:
        one_token = "it has no cache that can be rolled back"
    if one_token is None and trials.passes_differ(model):
        hint = "; it is in train mode, so try eval()" if model.training else ""
        one_token = f"several tokens in one pass do not give the logits of its generate(){hint}"
    return Route(reason, abilities.no_tree_reason(model), one_token, abilities.switches(model))
