"""KTO. Try `python examples/run_kto.py --help`."""

import sys

from nemo_rl_lite.cli import main

if __name__ == "__main__":
    sys.exit(main(["kto", *sys.argv[1:]]))
