"""`python -m nemo_rl_lite.cli`, the same as `nemo-rl-lite`."""

import sys

from nemo_rl_lite.cli import main

sys.exit(main())
