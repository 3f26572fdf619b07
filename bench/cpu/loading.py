"""The time and the peak memory of loading a target, each format in a process of its own. For Linux.

    python -m bench.cpu.loading --target ibm-granite/granite-3.1-1b-a400m-instruct

Memory is what the process holds beyond its start, by which time it has the model's code and its tokenizer.
`resident` includes mapped pages of the checkpoint, which the system can drop, and `private` does not.
"""

import argparse
import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

from poebridge_fast.models.checkpoints.checkpoint import Checkpoint
from poebridge_fast.models.checkpoints.loading import load_model, target_format, target_from
from poebridge_fast.models.memory import META

CPU = torch.device("cpu")
SAMPLE_SECONDS = 0.002


def _status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def _measure(target: str, quantize: str) -> str:
    checkpoint, form = Checkpoint(target), target_format(quantize, CPU)
    _, _tokenizer = target_from(checkpoint, META, "auto")
    resident, private, done = _status("VmRSS"), [_status("RssAnon")], threading.Event()

    def watch() -> None:
        while not done.wait(SAMPLE_SECONDS):
            private.append(_status("RssAnon"))

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    start = time.perf_counter()
    model = load_model(transformers.AutoModelForCausalLM, checkpoint, CPU, "auto", form)
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    weights = sum(p.nbytes for p in model.parameters())
    peaks = (f"{size / weights:.2f}" for size in (_status("VmHWM") - resident, max(private) - private[0]))
    return f"| {quantize} | {seconds:.1f} | {weights / 1e9:.2f} | {' | '.join(peaks)} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--target", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--quantize", nargs="+", default=["none", "int8", "int4"])
    args = parser.parse_args()
    print("| quantize | seconds | weights, GB | resident peak / weights | private peak / weights |")
    print("|---|---|---|---|---|")
    for quantize in args.quantize:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(_measure, args.target, quantize).result(), flush=True)


if __name__ == "__main__":
    main()
