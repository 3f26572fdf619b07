"""Server processes on loopback, for the benchmarks."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from typing import Any, NamedTuple

POEBRIDGE = (sys.executable, "-m", "poebridge_fast", "serve")


class Server(NamedTuple):
    url: str
    pid: int

    def get(self, path: str) -> str:
        with urllib.request.urlopen(self.url + path) as response:
            return response.read().decode()

    def metric(self, name: str) -> float:
        values = dict(line.rsplit(" ", 1) for line in self.get("/metrics").splitlines())
        return float(values[name])


@contextlib.contextmanager
def serving(*command: Any) -> Iterator[Server]:
    """For a command that takes --port, and answers /health once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen([*map(str, command), "--port", str(port)], stdout=log, stderr=log) as process,
    ):
        try:
            server = Server(f"http://127.0.0.1:{port}", process.pid)
            while not _is_ready(server):
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} failed:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield server
        finally:
            process.terminate()


def _is_ready(server: Server) -> bool:
    try:
        return bool(server.get("/health"))
    except OSError:
        return False
