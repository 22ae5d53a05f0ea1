"""Saves a view of a wandb project with our panels, through wandb's own workspace library."""

from typing import Any

from nemo_rl_lite.tracking.panels import SECTIONS
from nemo_rl_lite.tracking.wandb_client import OFFLINE_MODES, import_wandb
from nemo_rl_lite.tracking.wandb_run import SAMPLES_KEY
from nemo_rl_lite.utils.errors import InputError, RunError, summarize


def _sections() -> list[Any]:
    """Builds a workspace section for each of the report's, with the samples' table under Training."""
    import wandb_workspaces.reports.v2 as reports
    from wandb_workspaces.workspaces import Section

    sections = []
    for title, plots in SECTIONS.items():
        panels = [reports.LinePlot(title=", ".join(names), x="Step", y=list(names)) for names in plots]
        if title == "Training":
            panels.append(reports.WeavePanelSummaryTable(table_name=SAMPLES_KEY))
        sections.append(Section(name=title, panels=panels, is_open=True))
    return sections


def save_workspace(project: str, entity: str | None) -> str:
    """Saves a new view and returns its URL. It never replaces an earlier view, so no one's edits are lost."""
    wandb = import_wandb()
    mode = wandb.setup().settings.mode
    if mode in (*OFFLINE_MODES, "disabled"):
        raise InputError(f"a workspace is kept on wandb's server, but wandb's mode is {mode}")
    from wandb_workspaces.workspaces import Workspace

    sections = _sections()
    try:
        if not wandb.login(prompt=False, verify=False):
            raise InputError("nobody is logged in to wandb; run `wandb login` first")
        entity = entity or wandb.Api().default_entity
        workspace = Workspace(entity=entity, project=project, name="nemo-rl-lite", sections=sections)
        return workspace.save().url
    except InputError:
        raise
    except Exception as error:  # wandb's clients raise their own kinds
        raise RunError(f"wandb did not save the workspace in the project {project}: {summarize(error)}") from None
