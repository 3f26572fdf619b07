"""Which method serves a workload, and which models serve a text of some length."""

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
from ..models.pair import Pair


class Plan(NamedTuple):
    method: type[Method]
    models: Models
    workload: Workload
    why_slow: str | None = None  # why each round makes one token


def plan(pair: Pair, draft: DraftModel, workload: Workload, is_traced: bool = False) -> Plan:
    """A tree of the root alone still draws from the bridge. At w=0, only a trace has any use for it.

    Where "auto" gives each slot a share of the rows, a round gives the idle slots' shares to the busy ones.
    """
    options = draft.options_for(workload, pair.device, pair.format, pair.traffic.most_rows)
    is_shared = workload.options.tree_size == "auto" and options.tree_size not in ("auto", 1)
    if is_shared and pair.skips_idle_slots and workload.processors is None:
        options = draft.options_for(
            replace(workload, slots=1), pair.device, pair.format, pair.traffic.most_rows
        )
        workload = replace(workload, shared_rows=pair.format.free_rows)
    method: type[Method] = TreeMethod if options.tree_size else WindowsMethod
    if options.tree_size == "auto":
        method = SizedTreeMethod
    elif options.tree_size == 1 and options.mixture_weight == 0 and not is_traced:
        method = PlainMethod
    return Plan(method, pair, replace(workload, options=options))


class Stretch(NamedTuple):
    pair: Pair | None  # None if only generate()'s own steps are right
    end: int  # the length up to which that holds


def stretch(pair: Pair, length: int, end: int) -> Stretch:
    """For a text that grows from `length` to `end`, around the switches of the target."""
    switches, on_decoder = pair.target_route.switches, pair.target_route.own_forward is None
    first = min((each.length for each in switches), default=end)
    if end <= first:
        return Stretch(pair, end)
    has_two_sides = on_decoder and not any(each.keeps_changing for each in switches)
    if has_two_sides and all(length > each.length for each in switches):
        return Stretch(pair.past_switches, end)
    # A text of `first` tokens still gets its next one in the old way. Where generate() then reads the text
    # again, so can an engine. Otherwise its steps begin earlier, to hold the keys from before the switch.
    last = first + 1 if has_two_sides and all(each.rereads for each in switches) else first - 1
    return Stretch(pair, last) if length < last else Stretch(None, end)
