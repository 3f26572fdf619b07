"""The tests' models and prompts, and the comparison with generate() that most of them make."""

import contextlib
import copy
import functools
import re
import warnings
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers

from poebridge_fast import fast_generate, load_draft_model
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer
from poebridge_fast.models.drafters.masked import MaskedDraftModel
from poebridge_fast.models.weights import packing

ROOT = Path(__file__).parents[1]
MINI = ROOT / "tests" / "data" / "mini-pair"
MINI_PADDING = list(range(293, 304))  # rows of the mini target's head that its tokenizer does not name
_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
FULL_VOCAB = 48
_DELTA_RULE = {
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
}
_GEMMA_4 = {
    "sliding_window": 4,
    "global_head_dim": 32,
    "final_logit_softcapping": 4.0,
    "tie_word_embeddings": True,
}
# For each family on the built-in decoder, settings that use what is particular to it.
FAMILIES = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 16,
        },
    },
    "qwen2": {},
    "qwen3": {
        "head_dim": 24,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 2.0,
            "original_max_position_embeddings": 2048,
        },
    },
    "smollm3": {"no_rope_layer_interval": 2},
    "mistral": {"sliding_window": 5, "head_dim": 32},
    "ministral": {"sliding_window": 5, "head_dim": 16},
    "phi3": {
        "sliding_window": 6,
        "original_max_position_embeddings": 1024,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 100.0,
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
            "long_factor": [2.0, 3.0, 4.0, 5.0, 6.0, 7.0],
        },
    },
    "gemma3_text": {
        "sliding_window": 4,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 9,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 10.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0},
        },
    },
    "granitemoe": {
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.7,
        "logits_scaling": 1.5,
    },
    "qwen3_moe": {
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "mlp_only_layers": [0],
    },
    "qwen3_5_text": _DELTA_RULE,
    "qwen3_5_moe_text": {
        **_DELTA_RULE,
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 32,
    },
    "gemma4_text": {
        **_GEMMA_4,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": FULL_VOCAB,
        "hidden_size_per_layer_input": 16,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
    },
    "gemma4_unified_text": {
        **_GEMMA_4,
        "layer_types": ["sliding_attention", "full_attention"],
        "attention_k_eq_v": True,
        "num_key_value_heads": 2,
        "num_global_key_value_heads": 1,
    },
}
# With these settings every row takes all the experts, so no rounding can send it to other ones.
ALL_EXPERTS = {
    "granitemoe": {"num_experts_per_tok": 6},
    "qwen3_moe": {"num_experts_per_tok": 5},
    "qwen3_5_moe_text": {"num_experts_per_tok": 7},
    "gemma4_text": {"top_k_experts": 4},
}
_CENTRED = ("gemma3_text", "qwen3_5_text", "qwen3_5_moe_text")


def randomised(model, seed, spread=1.0):
    """Weights that make the logits depend on the whole text, whatever transformers initialises."""
    generator = torch.Generator().manual_seed(seed)
    for name, p in sorted(model.named_parameters()):
        if p.ndim >= 2:
            scale = 0.3 if "embed" in name else p.shape[-1] ** -0.5 * (spread if "lm_head" in name else 1)
            p.data = torch.randn(p.shape, generator=generator) * scale
    return model.eval()


def tiny_target(vocab=12, family="qwen2", seed=0, spread=1.0, **settings):
    """A real causal LM with no tokenizer and no end id."""
    config = transformers.AutoConfig.for_model(family, **{**_SIZES, "vocab_size": vocab, **settings})
    return randomised(transformers.AutoModelForCausalLM.from_config(config), seed, spread)


def tiny_drafter(vocab=12, seed=1, spread=1.0, tokenizer=None, context=2048, **settings):
    """A Dream for `vocab` tokens; its mask is one more."""
    model = tiny_target(vocab + 1, "qwen2", seed, spread, **settings)
    return MaskedDraftModel(model, tokenizer, vocab, context, shifted=True, causal_class=True).eval()


def full_target(family="qwen2", device="cpu", dtype=torch.float32, layers=2, **settings):
    """A larger `tiny_target`, new at each call, in which no norm or bias can be left out unnoticed."""
    sizes = {"intermediate_size": 48, "num_hidden_layers": layers, "max_position_embeddings": 4096}
    model = tiny_target(FULL_VOCAB, family, **copy.deepcopy(sizes | FAMILIES[family] | settings))
    for name, p in model.named_parameters():
        is_factor = "norm" in name and (family not in _CENTRED or "linear_attn" in name)
        p.data = torch.randn_like(p) * 0.2 + (is_factor or name.endswith("scale")) - 2 * ("A_log" in name)
        if family.startswith("gemma4") and "q_norm" in name:  # its scores have no scale of their own
            p.data *= len(p) ** -0.5
    for name, scalar in model.named_buffers():
        if name.endswith("layer_scalar"):
            scalar.uniform_(0.5, 1)
    return model.to(device, dtype)


def full_drafter(*args, context=2048, shifted=True, **settings):
    """A `full_target` as a drafter with merged projections. Its mask is the last token."""
    model = full_target(*args, **settings)
    packing.pack(model.model)
    return MaskedDraftModel(model, None, FULL_VOCAB - 1, context, shifted, causal_class=True)


def tabular(model, table):
    """Make the logits after token i equal table[i], with no rounding in any dtype that holds the table."""
    rows, size = len(table), 32
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        # Two entries of 1024 among 32 have a root mean square of 256, so they are normalised to 4.
        model.model.embed_tokens.weight.copy_(torch.eye(rows, size // 2).repeat(1, 2) * 1024)
        model.lm_head.weight.zero_()[: table.shape[1], :rows] = table.T / 4
    return model


class _Script(torch.nn.Module):
    def __init__(self, text, vocab):
        super().__init__()
        self.config = transformers.PretrainedConfig(vocab_size=vocab + 1)
        self.table = torch.nn.Parameter(torch.eye(vocab + 1)[text] * 50)

    def forward(self, input_ids, attention_mask):
        return SimpleNamespace(logits=self.table[: input_ids.shape[1]].repeat(len(input_ids), 1, 1))


def scripted_drafter(text, vocab=12):
    """Drafts text[i] at position i, prompt included. Its logits are `.model.table`."""
    return MaskedDraftModel(_Script(text, vocab), None, vocab, 2048)


def counting_pair(vocab=12):
    """After token i the target says i + 1. For a prompt that counts from 0, the drafter is always right."""
    target = tabular(tiny_target(vocab), torch.eye(vocab).roll(1, 1) * 50)
    return target, scripted_drafter([i % vocab for i in range(200)], vocab)


def mini_pair(device="cpu", dtype=torch.float32):
    """The paper's pair in miniature: target, drafter, the target's tokenizer."""
    target, tokenizer = load_with_tokenizer(MINI / "target", device, dtype)
    tokenizer.padding_side = "left"
    return target, load_draft_model(MINI / "draft", device, dtype), tokenizer


shared_mini_pair = functools.cache(mini_pair)  # for tests that change nothing in it


def padded(prompts, pad=0, device="cpu"):
    """Lists of ids as generate()'s left-padded inputs."""
    width = max(map(len, prompts))
    return {
        "input_ids": torch.tensor([[pad] * (width - len(p)) + p for p in prompts], device=device),
        "attention_mask": torch.tensor(
            [[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=device
        ),
    }


def random_prompts(*lengths, device="cpu"):
    return padded([torch.randint(1, FULL_VOCAB - 1, (n,)).tolist() for n in lengths], device=device)


def assert_same_as_generate(target, draft, options=None, **arguments):
    """Greedy output at w=0 equals that of generate(). Returns it."""
    arguments = {"do_sample": False, **arguments}
    options = {"mixture_weight": 0, "verify_window_size": 4, "max_lookahead": 8, **(options or {})}
    expected = target.generate(**arguments)
    found = fast_generate(target, draft_model=draft, **options, **arguments)
    assert found.tolist() == expected.tolist()
    assert (found.dtype, found.device) == (expected.dtype, expected.device)
    return found


@contextlib.contextmanager
def warns_once(reason, topic="own forward"):
    """Expects one warning on the topic, which matches `reason`; or, if that is None, no such warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    found = [str(w.message) for w in caught if topic in str(w.message)]
    assert len(found) == (reason is not None) and all(re.search(reason, each) for each in found), found


class Trusted:
    """A hook that passes for accelerate's: it takes a model to its own forward, which still scores drafts."""

    __module__ = "accelerate.hooks"

    def __init__(self, hook):
        self.hook = hook

    def __call__(self, *arguments):
        return self.hook(*arguments)


class Recorder:
    """A streamer that keeps what it is given."""

    def __init__(self):
        self.calls = []

    def put(self, value):
        assert value.device.type == "cpu"
        self.calls.append(value.tolist())

    def end(self):
        self.calls.append("end")


class Letters:
    """A tokenizer whose token i is text[i]; a space is a gap in its ids."""

    def __init__(self, text, end=None):
        self.text, self.eos_token_id = text, end and text.index(end)

    def get_vocab(self):
        return {letter: i for i, letter in enumerate(self.text) if letter != " "}

    def __len__(self):
        return len(self.get_vocab())
