"""What `--help` says of each decoding flag's default, for each command.

The drafters that decide these need torch, which `--help` must not wait for. So they are spelt out here, and
tests/cli/test_help.py holds them against what is applied.
"""

from typing import Any

from .. import presets
from ..config import Options

Stated = dict[str, Any]  # by setting

_FIXED_DEPTH = (
    "31 with no drafter; a block drafter's block; a causal or EAGLE-3 drafter: 3 on a CPU, 6 on a GPU; "
    f"a masked drafter: {Options.verify_window_size}"
)
_CONFIG = "the target's generation config"
_BUDGET = presets.BUDGET["max_new_tokens"]
_COMMON: Stated = vars(Options()) | {
    "anneal_temp": "on",
    "kv_window": "off",
    "prompt_lookup_num_tokens": "31 on a tree at w=0, else 0; a masked drafter: 0",
    "min_new_tokens": f"{_CONFIG}, else 0",
}

# Of `chat` and `serve`.
LIVE: Stated = {
    **_COMMON,
    **{name: f"{_CONFIG}; a masked drafter: {value}" for name, value in presets.SAMPLING.items()},
    "mixture_weight": f"0; a masked drafter: {Options.mixture_weight}",
    "tree_size": "auto, which is a fixed size above w=0; a masked drafter: 0",
    "verify_window_size": f"at most 15 for an auto tree on a CPU; otherwise {_FIXED_DEPTH}",
    "seed": "a new one each time",
    "max_new_tokens": f"{_CONFIG}, else no limit; a masked drafter: no limit",
}
GENERATE: Stated = LIVE | {"max_new_tokens": f"{_CONFIG}, else {_BUDGET}; a masked drafter: {_BUDGET}"}
# Of `eval` and `sweep`, which compare the bridge with exact decoding on one tree, at the paper's settings.
SCORING: Stated = {
    **_COMMON,
    **presets.SAMPLING,
    "mixture_weight": f"{Options.mixture_weight}, for the bridge's methods",
    "tree_size": "no drafter: 16 on a CPU, 32 on a GPU; a block drafter: 16 or 64; "
    "a causal or EAGLE-3 drafter: 4 or 64; a masked drafter: 0",
    "verify_window_size": _FIXED_DEPTH,
    "seed": 0,
    "max_new_tokens": "the preset's, else the task's",
}
