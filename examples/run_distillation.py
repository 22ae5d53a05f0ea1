"""Distillation. Try `python examples/run_distillation.py --help`."""

import sys

from nemo_rl_lite.cli import main

if __name__ == "__main__":
    sys.exit(main(["distillation", *sys.argv[1:]]))
