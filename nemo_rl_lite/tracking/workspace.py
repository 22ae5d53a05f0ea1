"""Saves a view of a wandb project with our panels, through wandb's own workspace library."""

from nemo_rl_lite.tracking.panels import SECTIONS
from nemo_rl_lite.tracking.wandb_run import SAMPLES_KEY, import_wandb
from nemo_rl_lite.utils.errors import InputError, RunError, summarize


def save_workspace(project: str, entity: str | None) -> str:
    """Returns its address. Each call saves a new view, so that no one's edits are lost."""
    wandb = import_wandb()
    if (mode := wandb.setup().settings.mode) in ("offline", "dryrun", "disabled"):
        raise InputError(f"a workspace is kept on wandb's server, but wandb's mode is {mode}")
    import wandb_workspaces.reports.v2 as reports
    import wandb_workspaces.workspaces as workspaces

    panels: dict[str, list] = {
        title: [reports.LinePlot(title=", ".join(names), x="Step", y=list(names)) for names in section]
        for title, section in SECTIONS.items()
    }
    panels["Training"].append(reports.WeavePanelSummaryTable(table_name=SAMPLES_KEY))
    sections = [workspaces.Section(name=title, panels=own, is_open=True) for title, own in panels.items()]
    try:
        if not wandb.login(prompt=False, verify=False):
            raise InputError("nobody is logged in to wandb; run `wandb login` first")
        entity = entity or wandb.Api().default_entity
        return workspaces.Workspace(entity=entity, project=project, name="nemo-rl-lite", sections=sections).save().url
    except InputError:
        raise
    except Exception as error:  # its clients raise their own kinds
        raise RunError(f"wandb did not save the workspace in the project {project}: {summarize(error)}") from None
