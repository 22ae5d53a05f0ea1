"""Failures that are reported as one message, without a traceback."""


class ReportedError(Exception):
    """A failure whose message is all that the user needs."""

    exit_code = 1


class InputError(ReportedError):
    """A bad config, bad data, or a resource that does not exist."""

    exit_code = 2


class RunError(ReportedError):
    """A run that cannot go on, for a known reason."""


class WorkerLost(RunError):
    """A worker died, hung or was cut off. New workers may get further."""


def summarize(error: BaseException) -> str:
    """The first line of another library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
