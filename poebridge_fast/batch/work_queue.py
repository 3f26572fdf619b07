"""The processes of one `torchrun` job, talking through its key-value store.

The leader (rank 0) alone touches the files, so machines need not share a disk. Each process takes the next
prompt when a slot is free, so none waits for a slower one. Everything sent is JSON.

A process that vanishes with its machine is given up on after an hour.
"""

import json
import os
import time
from collections.abc import Iterator
from typing import Any

PATIENCE = 3600  # seconds without a word, after which a process counts as lost


class WorkQueue:
    """One process's end of the queue."""

    def __init__(self) -> None:
        import torch.distributed as dist

        store, self.rank, size = next(dist.rendezvous("env://"))
        # The store outlives the processes when torchrun restarts them.
        self._store = dist.PrefixStore(f"poebridge/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        self._working, self._read = size - 1, 0

    def publish(self, plan: Any, items: list[Any]) -> None:
        """The leader offers the work."""
        for number, item in enumerate(items, 1):
            self._store.set(f"item/{number}", json.dumps(item))
        self._store.set("plan", json.dumps(plan))

    def close(self) -> None:
        """The leader lets the others go, once they finish what they hold."""
        self._store.set("closed", "")

    def plan(self) -> Any:
        """What the leader published, or None if it closed instead."""
        self._wait("plan", "closed")
        return None if self._store.check(["closed"]) else json.loads(self._store.get("plan"))

    def take(self) -> Iterator[Any]:
        """Items that no other process gets."""
        while not self._store.check(["closed"]) and self._store.check(
            [key := f"item/{self._store.add('taken', 1)}"]
        ):
            yield self._pop(key)

    def send(self, result: Any) -> None:
        self._post({"result": result})

    def leave(self, failure: str | None = None) -> None:
        self._post({"left": self.rank, "failure": failure})

    def receive(self, to_the_end: bool = False) -> Iterator[Any]:
        """The results sent so far; or all that will be, as they come."""
        while self._working:
            key = f"message/{self._read + 1}"
            if to_the_end:
                self._wait(key)
            elif not self._store.check([key]):
                return
            message = self._pop(key)
            self._read += 1
            if "result" in message:
                yield message["result"]
            elif message["failure"] is None:
                self._working -= 1
            else:
                raise RuntimeError(f"process {message['left']} failed: {message['failure']}")

    def _post(self, message: dict[str, Any]) -> None:
        self._store.set(f"message/{self._store.add('sent', 1)}", json.dumps(message))

    def _pop(self, key: str) -> Any:
        value = json.loads(self._store.get(key))
        self._store.delete_key(key)
        return value

    def _wait(self, *keys: str) -> None:
        """Until one of them exists. The store's own wait() is deaf to Ctrl-C."""
        deadline = time.monotonic() + PATIENCE
        while not any(self._store.check([key]) for key in keys):
            if time.monotonic() > deadline:
                raise RuntimeError(f"no word from the other processes in {PATIENCE} s; run again to resume")
            time.sleep(0.05)
