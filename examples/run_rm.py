"""Trains a reward model. Try `python examples/run_rm.py --help`."""

import sys

from nemo_rl_lite.cli import main

if __name__ == "__main__":
    sys.exit(main(["rm", *sys.argv[1:]]))
