from hydra.core.override_parser.overrides_parser import OverridesParser

from nemo_rl_lite.utils.compat.hydra import expand_sweeps


def test_a_sweep_gives_every_combination():
    overrides = OverridesParser.create().parse_overrides(["a=1,2", "b=[3,4]", "c=x,y"])
    assert expand_sweeps(overrides) == [[f"a={a}", "b=[3,4]", f"c={c}"] for a in "12" for c in "xy"]
