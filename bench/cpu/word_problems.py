"""Seeded arithmetic word problems of two or three steps, which SmolLM2-1.7B gets partly right."""

import random
import re
from collections.abc import Callable
from typing import NamedTuple

NAMES = ("Ana", "Ben", "Chen", "Dara", "Eli", "Femi", "Gus", "Hana")
THINGS = ("apples", "cards", "stamps", "pencils", "shells", "stickers")
_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


class Problem(NamedTuple):
    question: str
    answer: int

    def is_solved_by(self, response: str) -> bool:
        """By the last number in it."""
        numbers = _NUMBER.findall(response)
        return bool(numbers) and float(numbers[-1].replace(",", "")) == self.answer


Pick = Callable[[int, int], int]


def _boxes(pick: Pick, name: str, things: str) -> Problem:
    boxes, each, lost = pick(12, 39), pick(13, 68), pick(25, 140)
    text = f"{name} buys {boxes} boxes of {each} {things} and gives {lost} away. How many are left?"
    return Problem(text, boxes * each - lost)


def _change(pick: Pick, name: str, things: str) -> Problem:
    count, price, paid = pick(12, 29), pick(13, 34), 500 * pick(2, 3)
    text = f"{name} buys {count} {things} at ${price} each and pays with ${paid}. What is the change?"
    return Problem(text, paid - count * price)


def _shares(pick: Pick, name: str, things: str) -> Problem:
    friends, share, kept = pick(6, 19), pick(13, 59), pick(14, 89)
    text = (
        f"{name} has {friends * share + kept} {things}, keeps {kept}, and splits the rest evenly among "
        f"{friends} friends. How many does each friend get?"
    )
    return Problem(text, share)


def _together(pick: Pick, name: str, things: str) -> Problem:
    own, times, fewer = pick(41, 139), pick(3, 9), pick(13, 60)
    text = (
        f"{name} has {own} {things}. Jo has {times} times as many, and Kim has {fewer} fewer than Jo. "
        "How many do Jo and Kim have together?"
    )
    return Problem(text, 2 * own * times - fewer)


def _days(pick: Pick, name: str, things: str) -> Problem:
    start, daily, weeks = pick(120, 495), pick(14, 46), pick(2, 5)
    text = f"{name} has {start} {things} and gets {daily} more a day. How many are there after {weeks} weeks?"
    return Problem(text, start + daily * 7 * weeks)


def problems(count: int) -> list[Problem]:
    draw, kinds = random.Random(0), (_boxes, _change, _shares, _together, _days)
    return [
        kinds[i % len(kinds)](draw.randint, draw.choice(NAMES), draw.choice(THINGS)) for i in range(count)
    ]
