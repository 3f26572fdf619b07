"""Qwen's multi-token head. It drafts by EAGLE's scheme, from the target's final states.

A small model with such a head can also be a causal drafter for a larger relative. Which of the two is meant
shows only beside the target. So the head loads first, and the whole model once it meets another's target.
"""

import os
from typing import Any

import torch

from ...engine.interfaces import Drafter
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.loading import Dtype, target_from
from ..decoder.steps import Steps, X
from ..families.lender import Lender
from ..weights import packing
from ..weights.formats import Quantized
from . import mtp_network
from .base import DrafterSpec, DraftModel, Setup, Shape
from .causal import CausalDraftModel
from .eagle import EagleDrafter
from .feature_decoder import Scheme
from .mtp_network import HeadCheckpoint
from .trained import TrainedDraftModel


class WholeModel:
    """Where the rest of a head's checkpoint is, and the format to round it to."""

    def __init__(self, checkpoint: Checkpoint, form: Quantized | None) -> None:
        name = checkpoint.name
        self._name, self._hub = os.path.abspath(name) if os.path.exists(name) else name, checkpoint.hub
        self._form = None if checkpoint.is_quantized else form

    def load(self, device: torch.device, dtype: torch.dtype) -> DraftModel:
        with torch.inference_mode(False):  # it outlives the call that asks for it
            model, tokenizer = target_from(Checkpoint(self._name, **self._hub), device, dtype, self._form)
            packing.pack(model.base_model)
        return CausalDraftModel(model, tokenizer).eval()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds no credentials."""
        hub = {name: x for name, x in self._hub.items() if name not in ("token", "proxies")}
        return vars(self) | {"_hub": hub}


def _load(head: Checkpoint, device: torch.device, dtype: Dtype, form: Quantized | None) -> DraftModel:
    assert isinstance(head, HeadCheckpoint)
    network = mtp_network.load(head, device, dtype, form)
    return MtpDraftModel(network, head.whole.tokenizer(), WholeModel(head.whole, form))


class MtpDraftModel(TrainedDraftModel):
    """`model` is an `MtpModel`."""

    spec = DrafterSpec(
        "mtp",
        lambda checkpoint: isinstance(checkpoint, HeadCheckpoint),
        _load,
        trees=(Shape(4, 3), Shape(64, 6)),
        reads_target=True,
        keeps_states=True,
        drafts_windows=False,
    )

    def __init__(self, model: Any, tokenizer: Any, whole: WholeModel | None = None) -> None:
        super().__init__(model, tokenizer)
        self._whole = whole

    def for_target(self, target: Any) -> DraftModel:
        if self._whole is None or self.misfit(target) is None:
            return self
        if not self.stand_ins:
            self.stand_ins = [self._whole.load(self.device, self.dtype)]
        return self.stand_ins[0]

    def drafter(self, setup: Setup) -> Drafter:
        network, weights, lend = self.model, self.weights(setup), Lender(self.model, centred=True)
        token_norm, feature_norm = map(lend.norm, (network.pre_fc_norm_embedding, network.pre_fc_norm_hidden))
        entry = lend.projections(network.fc)

        def step(features: X, steps: Steps[X]) -> tuple[X, X]:
            both = steps.join(
                steps.norm(weights.embed(steps), token_norm), steps.norm(features, feature_norm)
            )
            (steps.residual,) = steps.project(both, entry)
            return (final := weights.run(steps)), final

        return EagleDrafter(self, setup, weights, Scheme(step, weights.width))

    def step_bytes(self, target: Any) -> int:
        """With the target's head, which is usually most of it."""
        config, weights = self.model.config, dict(self.model.named_parameters())
        share = config.num_experts_per_tok / config.num_experts if hasattr(config, "num_experts") else 1
        own = sum(p.nbytes * (share if ".experts." in name else 1) for name, p in weights.items())
        return int(own) + sum(p.nbytes for p in target.get_output_embeddings().parameters())
