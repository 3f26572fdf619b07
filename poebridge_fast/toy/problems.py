"""Generated word problems with checkable answers, split into a training part and a held-out part.

Each step of a worked answer takes one of several phrasings of unequal length. Where a later word falls
therefore depends on every earlier choice, which is what makes drawing positions independently go wrong.

A hash of a problem's numbers holds one problem in ten out of training, in every wording.
"""

import hashlib
import random
from dataclasses import dataclass

LARGEST_COUNT = 20
STEP_COUNTS = (3, 4)
HELD_OUT_ONE_IN = 10

PEOPLE = (("Mia", "she"), ("Ana", "she"), ("Zoe", "she"), ("Tom", "he"), ("Raj", "he"), ("Leo", "he"))
THINGS = ("apples", "coins", "books", "shells", "stamps", "pens")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday")
GAINS = ("finds", "buys", "wins")
LOSSES = ("loses", "sells", "drops")

STEP_PHRASINGS = (
    "{day}: {before}{sign}{amount}={after}.",
    "On {day} {pronoun} {verb} {amount}, so {after}.",
    "After {day} {pronoun} has {before}{sign}{amount}={after} {things}.",
    "Then {day} {effect} {amount}, which makes {after}.",
)
CLOSINGS = ("The answer is \\boxed{{{answer}}}.", "So {name} has \\boxed{{{answer}}} {things}.")


@dataclass(frozen=True)
class Problem:
    """Someone starts with `start` things, and the count moves by `changes`, one a day."""

    name: str
    pronoun: str
    things: str
    start: int
    changes: tuple[int, ...]
    verbs: tuple[str, ...]

    @property
    def question(self) -> str:
        events = "".join(
            f" On {day} {self.pronoun} {verb} {abs(change)}."
            for day, verb, change in zip(DAYS, self.verbs, self.changes, strict=False)
        )
        return f"{self.name} has {self.start} {self.things}.{events} How many now?"

    @property
    def answer(self) -> int:
        return self.start + sum(self.changes)

    @property
    def held_out(self) -> bool:
        """Decided by the numbers alone, so that no rewording of a held-out problem is ever trained on."""
        digest = hashlib.sha256(repr((self.start, self.changes)).encode()).digest()
        return int.from_bytes(digest[:8]) % HELD_OUT_ONE_IN == 0

    def solution(self, rng: random.Random) -> str:
        """A worked answer, phrased at random, that ends with the result in a box."""
        sentences = []
        count = self.start
        for day, verb, change in zip(DAYS, self.verbs, self.changes, strict=False):
            sentences.append(
                rng.choice(STEP_PHRASINGS).format(
                    day=day,
                    pronoun=self.pronoun,
                    things=self.things,
                    verb=verb,
                    effect="adds" if change > 0 else "takes",
                    sign="+" if change > 0 else "-",
                    before=count,
                    amount=abs(change),
                    after=count + change,
                )
            )
            count += change
        sentences.append(rng.choice(CLOSINGS).format(name=self.name, things=self.things, answer=count))
        return " ".join(sentences)


def _any_problem(rng: random.Random) -> Problem:
    count = start = rng.randint(2, 9)
    changes = []
    for _ in range(rng.choice(STEP_COUNTS)):
        change = rng.choice([c for c in range(-9, 10) if c and 0 <= count + c <= LARGEST_COUNT])
        changes.append(change)
        count += change
    name, pronoun = rng.choice(PEOPLE)
    verbs = tuple(rng.choice(GAINS if change > 0 else LOSSES) for change in changes)
    return Problem(name, pronoun, rng.choice(THINGS), start, tuple(changes), verbs)


def training_problem(rng: random.Random) -> Problem:
    """A random problem that is not held out."""
    while (problem := _any_problem(rng)).held_out:
        pass
    return problem


def held_out_problems() -> list[Problem]:
    """The test set: always the same 1,000 problems, no two with the same numbers."""
    rng = random.Random(0)
    problems: dict[tuple[int, tuple[int, ...]], Problem] = {}
    while len(problems) < 1000:
        if (problem := _any_problem(rng)).held_out:
            problems.setdefault((problem.start, problem.changes), problem)
    return list(problems.values())


def chat_prompt(question: str) -> str:
    """What the toy target's chat template makes of one question."""
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
