"""Times the preparation of generated conversations: `python benchmarks/prepare_data.py 100000 1000000`."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil


def write_rows(path: Path, count: int) -> None:
    with open(path, "w") as file:
        for n in range(count):
            question = f"A shop had {n} apples and sold {n % 97} of them. How many are left?"
            answer = f"It sold {n % 97}, so there are {n} - {n % 97} = {n - n % 97} apples left."
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": messages}), file=file)


def measure(command: list[str]) -> str:
    """Memory is the proportional set size summed over all processes, which counts a shared page once."""
    started, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(one.memory_full_info().pss for one in (process, *process.children(True))))
            time.sleep(0.5)
    if process.returncode:
        sys.exit(process.returncode)
    return f"{time.perf_counter() - started:.0f} s, {peak / 2**30:.2f} GiB"


if __name__ == "__main__":
    for count in map(int, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as folder:
            write_rows(Path(folder, "rows.jsonl"), count)
            command = [sys.executable, "-m", "nemo_rl_lite.cli", "preview", "sft"]
            command += [f"data.train.data_path='{folder}/rows.jsonl'", f"data.cache_dir='{folder}/cache'"]
            print(f"{count:,} rows: first start {measure(command)}; second start {measure(command)}", flush=True)
