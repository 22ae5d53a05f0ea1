"""Each algorithm's schema, by its name."""

from nemo_rl_lite.algorithms.grpo.config import GRPOConfig
from nemo_rl_lite.algorithms.sft.config import SFTConfig
from nemo_rl_lite.config.schema import DPOConfig, RunConfig

SCHEMAS: dict[str, type[RunConfig]] = {schema.algorithm: schema for schema in (DPOConfig, GRPOConfig, SFTConfig)}
