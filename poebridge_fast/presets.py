"""The pairs and tasks that the command knows, and the settings that it uses unless a flag says otherwise."""

from dataclasses import dataclass
from typing import Any

from . import toy

TOY = "toy"  # names the bundled target, or its masked drafter
TOY_BLOCK = "toy-block"
NO_DRAFTER = "none"  # the lookup alone
DREAM = "Dream-org/Dream-v0-Instruct-7B"
QWEN_MATH = "Qwen/Qwen2.5-Math-7B-Instruct"
QWEN_CODER = "Qwen/Qwen2.5-Coder-7B-Instruct"

# Each is (drafter, target).
PAPER = (DREAM, QWEN_MATH)
SMALL = ("FacebookAI/roberta-base", "openai-community/gpt2")
SMOL = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct")
# What choosing a default pair needs to know, so that it takes no network. Their weights are in bfloat16.
DRAFTER_KINDS = {PAPER[0]: "masked", SMALL[0]: "masked", SMOL[0]: "causal"}
_FIELDS = (
    "model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers",
    "num_attention_heads", "num_key_value_heads", "tie_word_embeddings",
)  # fmt: skip
_SHAPES = {
    **dict.fromkeys(PAPER, ("qwen2", 152064, 3584, 18944, 28, 28, 4, False)),
    SMOL[0]: ("llama", 49152, 576, 1536, 30, 9, 3, True),
    SMOL[1]: ("llama", 49152, 2048, 8192, 24, 32, 32, True),
}
DEFAULT_CONFIGS = {name: dict(zip(_FIELDS, shape, strict=True)) for name, shape in _SHAPES.items()}

_QWENS = ("3.5-4B", "3.5-9B", "3.5-27B", "3.5-35B-A3B", "3.5-122B-A10B", "3.6-27B", "3.6-35B-A3B")
_GEMMAS = ("E2B", "E4B", "12B", "26B-A4B", "31B")
# By target: the drafter that `--target` alone tries first, before the target's own head. Each is exact.
KNOWN_DRAFTERS = {
    TOY: TOY_BLOCK,
    SMOL[1]: SMOL[0],
    "Qwen/Qwen3-4B": "z-lab/Qwen3-4B-DFlash-b16",
    "Qwen/Qwen3-8B": "z-lab/Qwen3-8B-DFlash-b16",
    "meta-llama/Llama-3.1-8B-Instruct": "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",
    "Qwen/Qwen3-Coder-30B-A3B-Instruct": "z-lab/Qwen3-Coder-30B-A3B-DFlash",
    **{f"Qwen/Qwen{size}": f"z-lab/Qwen{size}-DFlash" for size in _QWENS},
    "Qwen/Qwen3.8-27B": "z-lab/Qwen3.8-27B-DFlash2",
    **{f"google/gemma-4-{size}-it": f"google/gemma-4-{size}-it-assistant" for size in _GEMMAS},
}
# By model_type and vocabulary size: a small model with the same tokens, and its parameters, for `doctor`.
SMALL_RELATIVES = {
    ("qwen3", 151936): ("Qwen/Qwen3-0.6B", 0.6e9),
    ("qwen3_5_text", 248320): ("Qwen/Qwen3.5-0.8B", 0.8e9),
    ("qwen2", 151936): ("Qwen/Qwen2.5-0.5B-Instruct", 0.5e9),
    ("qwen2", 152064): ("Qwen/Qwen2.5-0.5B-Instruct", 0.5e9),
    ("llama", 128256): ("meta-llama/Llama-3.2-1B-Instruct", 1.2e9),
    ("llama", 49152): (SMOL[0], 0.135e9),
    ("gemma3_text", 262208): ("google/gemma-3-270m-it", 0.27e9),
    ("gpt2", 50257): ("distilbert/distilgpt2", 0.082e9),
}

# The paper's, for masked drafters. Each is named, so that no checkpoint's own default slips in.
SAMPLING: dict[str, Any] = {
    "temperature": 0.2,
    "top_p": 0.95,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
BUDGET = {"max_new_tokens": 512}
# RoBERTa never learnt to fill long runs of masks, and GPT-2 repeats itself when cold.
_SMALL = {"max_lookahead": 8, "verify_window_size": 8, "temperature": 0.5, "max_new_tokens": 64}
_SHORT_NAMES = {name.split("/")[1]: name for name in SMALL}  # the hub still answers to these

MATHS_PROMPT = "Work through the problem step by step, then write the final answer inside \\boxed{}."
CODE_PROMPT = "You write correct Python."


# For `poebridge compare`: maths, code and chat, in turn.
PROMPTS = (
    "A train covers 180 km in 2 hours and 15 minutes. How far does it go in 4 hours? Show your working.",
    "Write a Python function that merges two sorted lists into one sorted list.",
    "What should I think about before I adopt a dog?",
    "A jacket costs $80. It is marked down by 25%, and then 8% tax is added. What is the final price?",
    "Write a Python class for a stack with push, pop and peek methods.",
    "Explain why the sky is blue to a ten-year-old.",
)


def draft_path(name: str) -> str:
    return {TOY: toy.DRAFT, TOY_BLOCK: toy.BLOCK_DRAFT}.get(name, name)


def target_path(name: str) -> str:
    return toy.TARGET if name == TOY else draft_path(name)  # a drafter is then refused as one


def settings(draft: str, target: str) -> dict[str, Any]:
    """What is particular to this pair, for `poebridge generate`."""
    if (_SHORT_NAMES.get(draft, draft), _SHORT_NAMES.get(target, target)) == SMALL:
        return _SMALL
    return {"max_new_tokens": toy.MAX_NEW_TOKENS} if target == TOY else {}


@dataclass(frozen=True)
class Setup:
    """A task together with its models and prompting."""

    task: str
    draft: str | None = None
    target: str | None = None
    system_prompt: str | None = None
    chat_template: bool = True
    num_fewshot: int | None = None  # None: as the task says
    max_new_tokens: int | None = None  # likewise
    limit: int | None = None  # problems from each task of a group
    batch_size: int = 1


def _paper(task: str, target: str, system_prompt: str, limit: int | None = None) -> Setup:
    return Setup(task, DREAM, target, system_prompt, num_fewshot=0, max_new_tokens=2048, limit=limit)


PRESETS = {
    "toy": Setup("poebridge_toy", TOY, TOY, max_new_tokens=toy.MAX_NEW_TOKENS, limit=200, batch_size=20),
    "gsm8k": _paper("poebridge_gsm8k", QWEN_MATH, MATHS_PROMPT),
    "math": _paper("poebridge_math", QWEN_MATH, MATHS_PROMPT, limit=215),
    "humaneval": _paper("poebridge_humaneval", QWEN_CODER, CODE_PROMPT),
    "mbpp": _paper("poebridge_mbpp", QWEN_CODER, CODE_PROMPT),
}
