"""Which method serves a workload."""

from dataclasses import replace
from typing import NamedTuple

from ..engine.interfaces import Models
from ..engine.method import Method
from ..engine.plain import PlainMethod
from ..engine.sequence import Workload
from ..engine.sized_tree import SizedTreeMethod
from ..engine.tree import TreeMethod
from ..engine.windows import WindowsMethod
from ..models.drafters.base import DraftModel
from ..models.drafters.lookup import LOOKUP
from ..models.pair import Pair


class Plan(NamedTuple):
    method: type[Method]
    models: Models
    workload: Workload
    why_slow: str | None = None  # why each round makes one token


def plan(pair: Pair, draft: DraftModel | None, workload: Workload, is_traced: bool = False) -> Plan:
    """A tree of the root alone still draws from the bridge. At w=0, only a trace has any use for it."""
    options = (draft or LOOKUP).options_for(workload, pair.device, pair.format)
    method: type[Method] = TreeMethod if options.tree_size else WindowsMethod
    if options.tree_size == "auto":
        method = SizedTreeMethod
    elif options.tree_size == 1 and options.mixture_weight == 0 and not is_traced:
        method = PlainMethod
    return Plan(method, pair, replace(workload, options=options))
