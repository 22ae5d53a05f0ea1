"""Private uses of wandb. Tested with wandb 0.32."""


def metadata_settings(enabled: bool) -> dict[str, bool]:
    """Returns the arguments of `wandb.Settings` that turn a run's metadata, with its command line, on or off.

    wandb marks settings that begin with `x_` as internal, and has no other that leaves the command line out.
    """
    return {"x_disable_meta": not enabled}
