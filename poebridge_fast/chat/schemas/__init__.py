"""JSON schemas as parts of a grammar.

llguidance is given no schema as it came. `limits` measures it, `rewriting` leaves only what llguidance
enforces exactly, and `trial` compiles the result in a process that may die.
"""

from typing import Any

from .document import Document
from .forcing import may_force_much
from .limits import ENDLESS, Budget, Trials
from .rewriting import KEYWORDS, TYPES, Rewriter

__all__ = ["ENDLESS", "KEYWORDS", "TYPES", "Budget", "Trials", "expression", "may_force_much"]


def expression(schema: dict[str, Any], is_strict: bool, budget: Budget) -> str:
    """The right side of a Lark rule. Unless it `is_strict`, what cannot be enforced is passed over."""
    budget.charge(schema)
    return Rewriter(Document(schema), is_strict, budget).expression()
