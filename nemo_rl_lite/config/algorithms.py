"""Each algorithm's schema, by its name."""

from nemo_rl_lite.config.grpo import GRPOConfig
from nemo_rl_lite.config.schema import DPOConfig, RunConfig
from nemo_rl_lite.config.sft import SFTConfig

SCHEMAS: dict[str, type[RunConfig]] = {schema.algorithm: schema for schema in (DPOConfig, GRPOConfig, SFTConfig)}
