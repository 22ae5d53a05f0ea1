"""Failures that are reported as one message, without a traceback."""

import re

from nemo_rl_lite.utils.redaction import redacted

OUT_OF_MEMORY = (
    "To need less memory, lower policy.sequence_packing.train_mb_tokens or policy.max_total_sequence_length, or set "
    "policy.dtensor_cfg.activation_checkpointing=true, a higher recomputed_layers, lora_cfg.enabled=true or "
    "cpu_offload=true. With a sampler, lower policy.generation.vllm_cfg.gpu_memory_utilization or cpu_kv_cache_mib. "
    "The batch size makes little difference. `nemo-rl-lite plan` estimates what a job needs"
)


class ReportedError(Exception):
    """A failure whose message is all that the user needs."""

    exit_code = 1


class InputError(ReportedError):
    """A bad config, bad data, or a resource that does not exist."""

    exit_code = 2


class RunError(ReportedError):
    """A run that cannot continue, for a known reason."""


class WorkerLost(RunError):
    """A worker died, hung or lost its connection. A restart may recover the run."""


class RewardError(RunError):
    """A reward, an environment or an agent failed. The workers are sound, so the run can still be saved."""


class Interrupted(ReportedError):
    """A run that a signal has stopped between two steps."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


def summarize(error: BaseException) -> str:
    """Returns the first line of another library's error, to quote in one of ours."""
    lines = redacted(str(error)).strip().splitlines()  # first, since a secret may span lines or end in a dot
    return lines[0].rstrip(".") if lines else type(error).__name__


def root_cause(traceback: str) -> str | None:
    """Returns the line that names the error from which the others in another process's traceback were raised."""
    chain = traceback.rpartition("During handling of the above exception")[2]
    line = re.search(r"^[\w.]+(Error|Exception)\b.*", redacted(chain), re.MULTILINE)
    return line[0].rstrip(".") if line else None
