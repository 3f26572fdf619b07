"""What every kind of drafter provides: a `DrafterSpec`, and a `DraftModel` that builds its `Drafter`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from ... import backends
from ...backends import Backend
from ...config import Options
from ...engine.interfaces import Drafter, EngineConfig
from ...engine.sequence import Workload
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.loading import Dtype
from ..fallback.route import Reading, Route, places
from ..vocabulary import Aligner, Vocabulary
from ..weights import packing
from ..weights.formats import PLAIN, Quantized, WeightFormat

BY_DRAFTER = ("mixture_weight", "verify_window_size", "tree_size")  # None leaves these to the drafter's kind
SIZED_DEPTH = 15  # the greatest of a tree that sizes itself
LOOKUP_DEPTH = 31  # the default of prompt_lookup_num_tokens
LEAST_TREE = 4  # a smaller one would not repay the drafter's passes


class Shape(NamedTuple):
    rows: int
    depth: int


@dataclass(frozen=True)
class DrafterSpec:
    """All that is known of a kind before its weights load. `loading.SPECS` lists them."""

    kind: str
    recognises: Callable[[Checkpoint], bool] = lambda _: False  # from the config alone
    load: Callable[[Checkpoint, torch.device, Dtype, Quantized | None], "DraftModel"] | None = None
    # Its fixed tree, on a CPU and on a GPU. With one, it is exact by default; without, the paper's.
    trees: tuple[Shape, Shape] | None = None
    max_depth: Callable[[Checkpoint], int | None] = lambda _: None
    reads_target: bool = False  # its hidden states, embedding and head; so it must be on its device
    keeps_states: bool = False  # one hidden state for each token, beside its keys and values
    drafts_thoughts: bool = True  # or else the commands turn a chat template's thinking off
    drafts_windows: bool = True  # which need logits that do not depend on the tokens drawn before

    def default_format(self, device: str) -> str | None:
        """Of its weights. One that has a say in the output by default is not rounded."""
        return "int4" if self.trees and device == "cpu" and backends.has_native() else None

    def defaults(self, devices: tuple[str, str], given: Mapping[str, Any]) -> dict[str, Any]:
        """The settings `BY_DRAFTER` that apply. `devices` are the drafter's and the target's.

        tree_size stays "auto" only at w=0. Above 0 the tree's shape is part of the distribution, so it must
        follow neither a clock nor the batch.
        """
        own = {name: given[name] for name in BY_DRAFTER if given.get(name) is not None}
        if self.trees is None:
            if own.get("tree_size") == "auto":
                raise ValueError(
                    f"tree_size 'auto' is for causal and block drafters: give a {self.kind} one a number"
                )
            return {name: getattr(Options, name) for name in BY_DRAFTER} | own
        found = {"mixture_weight": 0.0, "tree_size": "auto"} | own
        rows, depth = self.trees[devices[1].startswith("cuda")]
        if found["tree_size"] == "auto" and found["mixture_weight"] != 0:
            found["tree_size"] = rows
        elif found["tree_size"] == "auto" and _is_on_host(devices, given.get("backend")):
            depth = SIZED_DEPTH
        return {"verify_window_size": depth} | found


def _is_on_host(devices: tuple[str, str], backend: str | None) -> bool:
    return all(each.startswith("cpu") for each in devices) and backend != "triton"


class Setup(NamedTuple):
    """What a `Drafter` is built from."""

    target: Any
    target_route: Route
    route: Route  # its own
    aligner: Aligner | None
    config: EngineConfig
    capacity: int
    backend: Backend


def logits_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float64 else dtype


class DraftModel(nn.Module):
    """What `load_draft_model` returns. Public: `kind`, `tokenizer`, `device`, `dtype` and `to()`."""

    spec: ClassVar[DrafterSpec]
    is_model: ClassVar[bool] = True  # or else it is `LOOKUP`, which stands for no drafter
    stand_ins: Sequence["DraftModel"] = ()  # those that `for_target` has loaded; they move with it

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        self.model, self.tokenizer = model, tokenizer
        if model is None:  # one with no weights still has a device and a dtype
            self.placement = nn.Parameter(torch.empty(0), requires_grad=False)

    @property
    def kind(self) -> str:
        return self.spec.kind

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(p.dtype for p in self.parameters() if p.is_floating_point())

    def drafter(self, setup: Setup) -> Drafter:
        raise NotImplementedError

    def for_target(self, target: Any) -> "DraftModel":
        """The drafter that serves this target. Every caller that pairs the two asks for it first."""
        return self

    def check(self, target: Any) -> None:
        """Refuse a target that it cannot serve."""

    def reading(self) -> Reading:
        """As `route.read`. Its `borrowed` also holds what its `aligner` depends on."""
        return Reading(Route(), places(self.parameters()), None)

    def aligner(self, vocabulary: Vocabulary, target_ends: frozenset[int]) -> Aligner | None:
        """None if its tokens are the target's own."""
        return None

    def step_bytes(self, target: Any) -> int:
        """The weights that it reads for a level of a tree, or for all levels if one pass drafts them."""
        return sum(p.nbytes for p in self.parameters())

    def left_out(self) -> tuple[int, ...]:
        """If its tokens are the target's own: those that its head has no row for."""
        return ()

    def options(self, device: torch.device | None = None, /, **given: Any) -> Options:
        """A call's options: those given, over this kind's defaults, and within what it can draft.

        `device` is the target's, which pays for a tree's rows; by default, the drafter's own.
        """
        if self.spec.trees and given.get("kv_window") is not None:
            raise ValueError(f"kv_window has no meaning for a {self.kind} drafter, which caches all its text")
        devices = (self.device.type, (device or self.device).type)
        options = Options(**given | self.spec.defaults(devices, given))
        if not (options.tree_size or self.spec.drafts_windows):
            raise ValueError(
                f"tree_size must be at least 1 for a {self.kind} drafter, which drafts no windows"
            )
        return self._fitted(self._with_lookup(options))

    def _with_lookup(self, options: Options) -> Options:
        """Above w=0 its guesses would change the output, so there it must be asked for."""
        if options.prompt_lookup_num_tokens is None:
            is_on = self.spec.trees and options.tree_size and options.mixture_weight == 0
            return replace(options, prompt_lookup_num_tokens=LOOKUP_DEPTH if is_on else 0)
        if options.prompt_lookup_num_tokens and not (self.spec.trees and options.tree_size):
            raise ValueError(
                "prompt_lookup_num_tokens must be 0 with a masked drafter and on windows: "
                "the lookup adds to the tree of any other drafter"
            )
        return options

    def options_for(
        self,
        workload: Workload,
        device: torch.device,
        form: WeightFormat = PLAIN,
        most_rows: int | None = None,
    ) -> Options:
        """Its options, settled for its size. tree_size stays "auto" only where the host can size trees.

        Elsewhere it is a slot's share of the rows that are nearly free in `form`, the target's format, and
        at most `most_rows`.
        """
        options, trees = workload.options, self.spec.trees
        if options.tree_size != "auto" or _is_on_host((self.device.type, device.type), options.backend):
            return options
        assert trees is not None
        rows = min(
            trees[device.type != "cpu"].rows, form.free_rows // workload.slots, most_rows or form.free_rows
        )
        return replace(options, tree_size=rows if rows >= LEAST_TREE else 1)

    def _fitted(self, options: Options) -> Options:
        return options

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """Behind `to()`, `half()` and the like, which convert each tensor on its own."""
        was_packed = packing.is_packed(self)
        super()._apply(fn, recurse)
        if was_packed:
            packing.pack(self)
        for each in self.stand_ins:
            each._apply(fn, recurse)
        return self
