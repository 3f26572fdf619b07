"""A real `poebridge serve`, on the toy pair."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path

import pytest

from poebridge_fast import toy

openai = pytest.importorskip("openai")
PATIENCE = 120  # seconds, after which a test has hung
CHAT = {"model": "toy", "messages": [{"role": "user", "content": toy.EXAMPLE}]}
ENDLESS = CHAT | {"ignore_eos": True, "max_tokens": 1900, "temperature": 3}


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


class Server:
    def __init__(self, process, log, key):
        self.process, self._log, self._key = process, log, key
        ready = eventually(lambda: re.search(r"serving .* at http://(\S+)/v1", self.log) or process.poll())
        assert process.poll() is None, self.log
        self.address = ready[1]
        url, key = f"http://{self.address}/v1", key or "none"
        self.api = openai.OpenAI(base_url=url, api_key=key, max_retries=0, _strict_response_validation=True)
        self.lenient = openai.OpenAI(base_url=url, api_key=key, max_retries=0)

    @property
    def log(self):
        return self._log.read_text()

    def open(self, body=None, path="/v1/chat/completions", method=None, **headers):
        """A connection that has sent this request."""
        connection = HTTPConnection(self.address, timeout=PATIENCE)
        headers = ({"Authorization": f"Bearer {self._key}"} if self._key else {}) | headers
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def ask(self, *arguments, **options):
        """The response, with its `text`."""
        with contextlib.closing(self.open(*arguments, **options)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
        return response

    def metric(self, name):
        return float(re.search(rf"^poebridge_{name} (\S+)$", self.ask(path="/metrics").text, re.MULTILINE)[1])

    def wait_for(self, running, waiting=0):
        eventually(
            lambda: [self.metric(f"{x}_sequences") for x in ("running", "waiting")] == [running, waiting]
        )


@contextlib.contextmanager
def serving(*flags, key=None, prelude=""):
    """`prelude` is Python that runs in the server first."""
    start = "from poebridge_fast.cli.main import main; sys.exit(main())"
    script = f"import sys, torch; torch.set_num_threads(1)\n{prelude}\n{start}"
    flags = ["serve", "--target", "toy", "--device", "cpu", "--port", "0", *map(str, flags)]
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as file:
        command = [sys.executable, "-c", script, *flags, *(["--api-key", key] if key else [])]
        with subprocess.Popen(command, stdout=file, stderr=file, cwd=Path(__file__).parents[2]) as process:
            try:
                yield Server(process, log, key)
            finally:
                process.kill()
