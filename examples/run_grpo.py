"""GRPO. Try `python examples/run_grpo.py --help`."""

import sys

from nemo_rl_lite.cli import main

if __name__ == "__main__":
    sys.exit(main(["grpo", *sys.argv[1:]]))
