"""The command line. Nothing heavy is imported until the config has been checked."""

import argparse
import json
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

from nemo_rl_lite.cli.arguments import parse
from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.config.validate import leaves
from nemo_rl_lite.utils.errors import Interrupted, ReportedError, RunError
from nemo_rl_lite.utils.terminal import print_result, say, say_error


def _carry_out(arguments: argparse.Namespace, config: RunConfig) -> None:
    from nemo_rl_lite.runner import api, planning, preview
    from nemo_rl_lite.tracking.run_folder import as_json_values

    if arguments.command == "plan":
        planning.run_plan(config, arguments.gpu_memory, arguments.json)
    elif arguments.command == "preview":
        preview.run_preview(config)
    elif arguments.command == "eval":
        print_result(json.dumps(as_json_values(api.evaluate(config))))
    else:
        api.run(config)


def _with_configs(arguments: argparse.Namespace) -> None:
    from nemo_rl_lite.cli.compose import builtin_defaults, load_configs
    from nemo_rl_lite.tracking.run_folder import config_as_yaml

    configs = load_configs(arguments.overrides, arguments.config, arguments.multirun, algorithm=arguments.algorithm)
    if arguments.cfg:
        documents = [config_as_yaml(config.model_dump(mode="json")) for config in configs]
        sys.stdout.buffer.write("---\n".join(documents).encode())  # UTF-8 in any locale, as --config reads it
        return
    is_quiet = arguments.command == "plan" and arguments.json  # so that a program can read the output
    is_sweep = arguments.multirun and arguments.command == "train"
    failed = []
    for number, config in enumerate(configs, 1):
        if arguments.multirun and not is_quiet:
            folder = f", in {config.output_dir}" if is_sweep else ""
            say(f"Run {number} of {len(configs)}{folder}: {config.logger.wandb.name or 'nothing varies'}")
        tuned = builtin_defaults(config.algorithm)
        if tuned and not config.data.is_named and arguments.command in ("train", "preview"):
            say(f"Defaults for the built-in data: {', '.join(f'{key}={value}' for key, value in leaves(tuned))}")
        try:
            _carry_out(arguments, config)
        except RunError as error:
            if not is_sweep:
                raise
            say_error(f"error: {error}")  # a rate that diverges must not cost the other runs
            failed.append(config)
    if is_sweep:
        from nemo_rl_lite.runner.summary import summarize_sweep

        summarize_sweep(configs, failed)
    if failed:
        raise RunError(f"{len(failed)} of the sweep's {len(configs)} runs failed")


def _run(arguments: argparse.Namespace) -> None:
    if arguments.command == "report":
        from nemo_rl_lite.runner.reports import write_report

        say(f"Report: {write_report(arguments.runs, arguments.output)}")
    elif arguments.command == "export":
        from nemo_rl_lite.runner.export import export_run

        export_run(arguments.run, arguments.output, arguments.step, arguments.dtype)
    elif arguments.command == "chat":
        from nemo_rl_lite.runner.chat import run_chat

        with suppress(KeyboardInterrupt):
            run_chat(arguments.model, arguments.system, arguments.temperature, arguments.max_new_tokens)
    elif arguments.command == "convert":
        from nemo_rl_lite.cli.nemo_rl.convert import run_convert

        run_convert(arguments.file)
    elif arguments.command == "workspace":
        from nemo_rl_lite.tracking.workspace import save_workspace

        say(f"Workspace: {save_workspace(arguments.project, arguments.entity)}")
    else:
        _with_configs(arguments)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `nemo-rl-lite ARGV`, and returns its exit code."""
    stopped_by = signal.SIGINT

    def interrupt(*_: object) -> None:
        nonlocal stopped_by
        stopped_by = signal.SIGTERM
        raise KeyboardInterrupt  # unwinds as Ctrl-C does, so that the workers are stopped

    previous_handler = signal.signal(signal.SIGTERM, interrupt)
    try:
        _run(parse(sys.argv[1:] if argv is None else argv))
    except Interrupted as interruption:
        say_error(f"Interrupted. {interruption}")
        return interruption.exit_code
    except ReportedError as error:
        say_error(f"error: {error}")
        return error.exit_code
    except KeyboardInterrupt:
        say_error("Interrupted. The metrics and checkpoints so far are kept; no new checkpoint was saved.")
        return 128 + stopped_by
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return 0
