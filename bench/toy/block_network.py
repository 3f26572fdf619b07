"""The toy's block drafter and its DSpark head: the networks as they are trained, and their loss."""

from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, Qwen3Config, Qwen3Model
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm, apply_rotary_pos_emb

from . import checkpoints

BLOCK_SIZE = 16
TARGET_LAYERS = [0, 1]
ANCHORS = 6  # blocks for each answer in a step
DECAY = 7  # a row's weight in the loss falls by e over this many rows: the late ones are seldom reached
MARKOV_RANK = 32
SHAPE: dict[str, Any] = checkpoints.ARCHITECTURE | {"num_hidden_layers": 2, "head_dim": 16}


class BlockNetwork(nn.Module):
    """Qwen3's layers, which attend to keys and values that are made from the target's hidden states."""

    def __init__(self, mask_id: int) -> None:
        super().__init__()
        body, width = Qwen3Model(Qwen3Config(vocab_size=1, **SHAPE)), SHAPE["hidden_size"]
        self.mask_id = mask_id
        self.layers: Any = body.layers
        self.norm, self.rotary_emb = body.norm, body.rotary_emb
        self.fc = nn.Linear(len(TARGET_LAYERS) * width, width, bias=False)
        self.hidden_norm = Qwen3RMSNorm(width, SHAPE["rms_norm_eps"])
        self.markov_head: nn.Module | None = None

    def add_markov_head(self, tokens: int) -> nn.Module:
        """It begins by adding nothing, and is all that is trained from here on."""
        self.requires_grad_(False)
        codes, bias = nn.Embedding(tokens, MARKOV_RANK), nn.Linear(MARKOV_RANK, tokens, bias=False)
        nn.init.zeros_(bias.weight)
        self.markov_head = nn.Sequential(OrderedDict(markov_w1=codes, markov_w2=bias))
        return self.markov_head

    def loss(self, target: Any, answers: Sequence[tuple[list[int], int]]) -> Tensor:
        """On blocks at random anchors. Each answer is a whole text, and the length of its prompt."""
        longest = max(len(text) for text, _ in answers)
        texts = torch.tensor([text + [-1] * (longest + BLOCK_SIZE - len(text)) for text, _ in answers])
        anchors = torch.stack([torch.randint(start - 1, len(t) - 1, (ANCHORS,)) for t, start in answers])
        rows = torch.arange(BLOCK_SIZE).repeat(ANCHORS)
        anchor_of = anchors.repeat_interleave(BLOCK_SIZE, 1)
        labels = texts.gather(1, anchor_of + rows)
        with torch.no_grad():
            states = target.model(texts[:, :longest].clamp(min=0), output_hidden_states=True).hidden_states
            x = target.model.embed_tokens(torch.where(rows == 0, labels, self.mask_id))

        # All of a text's blocks share a pass. Each sees the text before its anchor, and itself.
        block_of = torch.arange(ANCHORS).repeat_interleave(BLOCK_SIZE)
        same_block = (block_of == block_of[:, None]).expand(len(texts), -1, -1)
        sees = torch.cat([torch.arange(longest) < anchor_of[..., None], same_block], -1)[:, None]
        cache = self._context(torch.cat([states[i + 1] for i in TARGET_LAYERS], -1))
        rotary = self.rotary_emb(x, anchor_of + rows)
        for layer in self.layers:
            x = layer(
                x, sees, None, cache, position_embeddings=rotary
            )  # the cache's keyword varies by release

        scored = (rows > 0) & (labels >= 0)
        weights = torch.exp(-(rows - 1) / DECAY).expand_as(labels)[scored]
        logits = target.lm_head(self.norm(x[scored]))
        if self.markov_head is not None:
            logits = logits + self.markov_head(labels.roll(1, 1)[scored])
        losses = F.cross_entropy(logits, labels[scored], reduction="none")
        return (losses * weights).sum() / weights.sum()

    def _context(self, states: Tensor) -> DynamicCache:
        context, cache = self.hidden_norm(self.fc(states)), DynamicCache()
        rotary = self.rotary_emb(context, torch.arange(context.shape[1])[None])
        for index, layer in enumerate(self.layers):
            attention = layer.self_attn
            keys, values = (
                projection(context).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
                for projection in (attention.k_proj, attention.v_proj)
            )
            keys = attention.k_norm(keys)
            cache.update(apply_rotary_pos_emb(keys, keys, *rotary)[1], values, index)
        return cache

    def save(self, folder: Path, target: Any) -> None:
        config: dict[str, Any] = {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "block_size": BLOCK_SIZE,
            "dflash_config": {"mask_token_id": self.mask_id, "target_layer_ids": TARGET_LAYERS},
            "num_target_layers": target.config.num_hidden_layers,
        }
        if self.markov_head is not None:  # the layers were trained with an anchor that predicts nothing
            config["architectures"] = ["DSparkDraftModel"]
            config["dflash_config"] |= {"markov_rank": MARKOV_RANK, "sample_from_anchor": False}
        checkpoints.save_model(folder, self, config | SHAPE, target.config.vocab_size)
