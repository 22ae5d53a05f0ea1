"""SFT. Try `python examples/run_sft.py --help`."""

import sys

from nemo_rl_lite.cli import main

if __name__ == "__main__":
    sys.exit(main(["sft", *sys.argv[1:]]))
