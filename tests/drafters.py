"""Tiny drafters of each kind but the masked, and the trained ones' passes without our decoder."""

import torch
import transformers
from transformers.models.qwen3.modeling_qwen3 import apply_rotary_pos_emb

from poebridge_fast.models.drafters.assistant import AssistantDraftModel
from poebridge_fast.models.drafters.block import BlockDraftModel
from poebridge_fast.models.drafters.block_network import DFlashModel
from poebridge_fast.models.drafters.causal import CausalDraftModel
from poebridge_fast.models.drafters.dflash2 import DFlash2DraftModel
from poebridge_fast.models.drafters.dspark import DSparkDraftModel
from poebridge_fast.models.drafters.eagle import EagleDraftModel
from poebridge_fast.models.drafters.eagle_network import EagleModel
from poebridge_fast.models.drafters.mtp import MtpDraftModel
from poebridge_fast.models.drafters.mtp_network import MtpModel
from poebridge_fast.models.weights import packing

from . import factory

MINI_DFLASH = factory.ROOT / "tests" / "data" / "mini-dflash"
CONDITIONED = ("dspark", "dflash2", "eagle3")
MINI_TRAINED = MINI_DFLASH.with_name("mini-trained")


def tiny_block(target, block_size=4, target_layers=None, **settings):
    """By default it reads every layer of the target, the last one too."""
    theirs = target.config
    sizes = {"intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    own = {"mask_token_id": 0, "target_layer_ids": target_layers or list(range(theirs.num_hidden_layers))}
    config = transformers.Qwen3Config(
        vocab_size=theirs.vocab_size, hidden_size=theirs.hidden_size, block_size=block_size,
        dflash_config=own, num_target_layers=theirs.num_hidden_layers, **sizes | settings,
    )  # fmt: skip
    network = _lively(DFlashModel(config))
    packing.pack(network)
    return BlockDraftModel(network, None)


def tiny_conditioned(kind, target):
    """A one-layer DSpark or EAGLE-3 drafter whose head has every second token, or a DFlash 2 drafter."""
    sizes = {"intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {name: getattr(target.config, name) for name in ("vocab_size", "hidden_size")}
    half, own = sizes["vocab_size"] // 2, {"block_size": 3, "mask_token_id": 0, "target_layer_ids": [-1]}
    selector = {"conv_kernel_size": 2, "conv_group_size": 4, "selector_rank": 4, "selector_top_k": 3}
    wrapper, network, settings = {
        "dspark": (DSparkDraftModel, DFlashModel, {"dflash_config": own, "markov_rank": 4}),
        "dflash2": (DFlash2DraftModel, DFlashModel, {"dflash_config": own | selector}),
        "eagle3": (EagleDraftModel, EagleModel, {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [-1]}}),
    }[kind]
    settings |= {"architectures": [wrapper.__name__], "draft_vocab_size": None if kind == "dflash2" else half}
    network = factory.randomised(network(transformers.Qwen3Config(**sizes, **settings)), 2)
    network.token_ids = torch.arange(half) * 2 if network.is_reduced else None
    packing.pack(network)
    return wrapper(network, None)


def tiny_mtp(target):
    """For a Qwen3.5, with or without experts."""
    own = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "tie_word_embeddings": False}
    own["num_target_layers"] = target.config.num_hidden_layers
    network = _lively(MtpModel(type(target.config).from_dict(target.config.to_dict() | own)))
    packing.pack(network)
    return MtpDraftModel(network, None)


def tiny_assistant(target, ordered=True, width=48, tied=True):
    """For a Gemma 4. If it is `ordered`, its head scores 2 of 6 clusters of tokens."""
    theirs, last = target.config, target.config.per_layer_config[target.config.num_hidden_layers - 1]
    text = {name: getattr(theirs, name) for name in ("model_type", "vocab_size", "sliding_window")}
    text |= {"hidden_size": width, "intermediate_size": 32, "num_attention_heads": 4, "global_head_dim": 32}
    text |= {name: getattr(theirs.per_layer_config[0], name) for name in ("num_key_value_heads", "head_dim")}
    text |= {"attention_k_eq_v": True, "num_global_key_value_heads": last.num_key_value_heads}
    text |= {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "num_kv_shared_layers": 3}
    config = transformers.AutoConfig.for_model(
        theirs.model_type.replace("text", "assistant"), text_config=text, tie_word_embeddings=tied,
        backbone_hidden_size=theirs.hidden_size, use_ordered_embeddings=ordered, num_centroids=6,
        centroid_intermediate_top_k=2,
    )  # fmt: skip
    network = _lively(transformers.AutoModelForCausalLM.from_config(config))
    for layer, scalar in zip(network.model.layers, (0.6, 0.9, 0.7), strict=True):
        layer.self_attn.q_norm.weight.data /= 4  # its scores have no scale of their own
        layer.layer_scalar.fill_(scalar)
    if ordered:
        order = torch.randperm(theirs.vocab_size, generator=torch.Generator().manual_seed(4))
        network.masked_embedding.token_ordering.copy_(order)
    return AssistantDraftModel(network, None)


def _lively(network):
    """No norm can be left out unnoticed."""
    generator = torch.Generator().manual_seed(3)
    for p in factory.randomised(network, 2).parameters():
        p.data += torch.randn(p.shape, generator=generator) * 0.2 * (p.ndim == 1)
    return network


def tiny_causal(vocab=12, family="qwen2", seed=1, spread=1.0, tokenizer=None, **settings):
    settings |= {"rotary_dim": 8} if family == "gptj" else {}
    return CausalDraftModel(factory.tiny_target(vocab, family, seed, spread, **settings), tokenizer)


def full(kind, target):
    """A drafter for a `full_target`, on its device and in its dtype."""
    if kind == "masked":
        return factory.full_drafter(device=target.device, dtype=target.dtype, layers=1)
    if kind in CONDITIONED:
        return tiny_conditioned(kind, target).to(target.device, target.dtype)
    draft = (
        tiny_block(target)
        if kind == "block"
        else CausalDraftModel(factory.full_target("qwen3", layers=1), None)
    )
    packing.pack(draft.to(target.device, target.dtype).model.base_model)
    return draft


def _keys_and_values(network, layer, x, start):
    attention = layer.self_attn
    k, v = (p(x).unflatten(-1, (-1, attention.head_dim)) for p in (attention.k_proj, attention.v_proj))
    return torch.stack([_rotated(network, attention.k_norm(k), start), v])


def _rotated(network, x, start):
    positions = torch.arange(start, start + len(x), device=x.device)[None]
    return apply_rotary_pos_emb(x[None], x[None], *network.rotary_emb(x, positions), unsqueeze_dim=2)[0][0]


@torch.no_grad()
def block_context(target, draft, text):
    """[layers, (keys, values), tokens, heads, head size] for all of the text but its last token."""
    network, ids = draft.model, torch.as_tensor(text, device=draft.device)[None]
    states = target(input_ids=ids, output_hidden_states=True).hidden_states
    joined = torch.cat([states[i + 1][0, :-1] for i in network.shape.target_layers], -1)
    context = network.hidden_norm(network.fc(joined))
    return torch.stack([_keys_and_values(network, layer, context, 0) for layer in network.layers])


@torch.no_grad()
def block_logits(target, draft, text):
    """[block size - 1, V] for the positions after the text."""
    network, start = draft.model, len(text) - 1
    block = [int(text[-1])] + [network.shape.mask_id] * (network.shape.block_size - 1)
    x = target.get_input_embeddings()(torch.tensor(block, device=draft.device))
    for layer, context in zip(network.layers, block_context(target, draft, text), strict=True):
        attention, normed = layer.self_attn, layer.input_layernorm(x)
        q = attention.q_norm(attention.q_proj(normed).unflatten(-1, (-1, attention.head_dim)))
        entries = torch.cat([context, _keys_and_values(network, layer, normed, start)], 1)
        k, v = entries.repeat_interleave(attention.num_key_value_groups, 2)
        weights = (torch.einsum("qhd,khd->hqk", _rotated(network, q, start), k) * attention.scaling).softmax(
            -1
        )
        x = x + attention.o_proj(torch.einsum("hqk,khd->qhd", weights, v).flatten(1))
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    return target.get_output_embeddings()(network.norm(x))[1:]


@torch.no_grad()
def eagle_logits(target, draft, text, path, window):
    """Its head's logits after the text and a path, for a Llama's layer with both of speculators' norms."""
    network, ids = draft.model, torch.tensor([*text, *path])
    (layer,), states = network.layers, target(ids[None, : len(text)], output_hidden_states=True).hidden_states
    joined = torch.cat([states[i + 1][0, :-1] for i in network.shape.target_layers], -1)
    features, attention = network.fc(network.input_norm(joined)), layer.self_attn
    embedding = network.embed_tokens or target.get_input_embeddings()
    for _ in range(len(path) + 1):
        x = layer.hidden_norm(features)
        both = torch.cat([layer.input_layernorm(embedding(ids[1 : len(x) + 1])), x], -1)
        projections = (attention.q_proj, attention.k_proj, attention.v_proj)
        q, k, v = (p(both).unflatten(-1, (-1, attention.head_dim)) for p in projections)
        entries = torch.stack([_rotated(network, k, 0), v])[:, -(window or len(x)) :]
        k, v = entries.repeat_interleave(attention.num_key_value_groups, 2)
        weights = (torch.einsum("hd,khd->hk", _rotated(network, q, 0)[-1], k) * attention.scaling).softmax(-1)
        x = x[-1] + attention.o_proj(torch.einsum("hk,khd->hd", weights, v).flatten())
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        features = torch.cat([features, x[None]])
    return network.lm_head(network.norm(x))


@torch.no_grad()
def mtp_logits(target, draft, text, path):
    """After the text and a path: the arithmetic of vLLM's `qwen3_5_mtp.py`, around transformers' layer."""
    network, ids = draft.model, torch.tensor([[*text, *path]])
    features = target.model(ids[:, : len(text) - 1]).last_hidden_state
    for _ in range(len(path) + 1):
        count = features.shape[1]
        tokens = network.pre_fc_norm_embedding(target.get_input_embeddings()(ids[:, 1 : count + 1]))
        x = network.fc(torch.cat([tokens, network.pre_fc_norm_hidden(features)], -1))
        angles = network.rotary_emb(x, torch.arange(count).expand(3, 1, -1))
        mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
        x = network.norm(network.layers[0](x, position_embeddings=angles, attention_mask=mask))
        features = torch.cat([features, x[:, -1:]], 1)
    return target.lm_head(features[0, -1])


@torch.no_grad()
def assistant_logits(target, draft, text, path):
    """After the text and a path: transformers' assistant, fed as its candidate generator feeds it."""
    asked = {"output_hidden_states": True, "return_shared_kv_states": True, "use_cache": False}
    read = target(torch.tensor([text[:-1]]), **asked)
    feature, position = read.hidden_states[-1][:, -1:], torch.tensor([[len(text) - 1]])
    for token in (text[-1], *path):
        both = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), feature], -1)
        out = draft.model(inputs_embeds=both, position_ids=position, shared_kv_states=read.shared_kv_states)
        feature = out.last_hidden_state
    return out.logits[0, 0]
