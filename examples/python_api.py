"""Trains from Python, scores the result, and compares two runs on one page. Its arguments are overrides."""

import sys
from datetime import datetime
from pathlib import Path

import nemo_rl_lite as rl

if __name__ == "__main__":
    folder = Path("outputs", f"python-api-{datetime.now():%Y%m%d-%H%M%S}")
    settings = ["cluster.launcher=local", "sft.max_num_steps=3", *sys.argv[1:]]
    results = [
        rl.run(rl.load_config("sft", f"output_dir={folder / lr}", f"policy.optimizer.kwargs.lr={lr}", *settings))
        for lr in ("1e-5", "1e-4")
    ]
    best = min(results, key=lambda result: result.metrics["validation/loss"])
    print(rl.evaluate(rl.load_config("sft", *settings, f"policy.model_name='{best.model_dir}'")))
    print(rl.write_report([result.output_dir for result in results], folder / "report.html"))
