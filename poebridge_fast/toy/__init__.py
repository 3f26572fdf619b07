"""A toy target and its drafters, which solve small word problems, for use with no network.

They know the few dozen words of `problems.py` and nothing else.
`python -m poebridge_fast.toy.train` makes them.
"""

from pathlib import Path

DRAFT = str(Path(__file__).with_name("draft"))
BLOCK_DRAFT = str(Path(__file__).with_name("block"))
DSPARK_DRAFT = str(Path(__file__).with_name("dspark"))
TARGET = str(Path(__file__).with_name("target"))
EXAMPLE = (
    "Mia has 9 pens. On Monday she sells 7. On Tuesday she loses 2. On Wednesday she wins 5."
    " On Thursday she wins 3. How many now?"
)
MAX_NEW_TOKENS = 72
