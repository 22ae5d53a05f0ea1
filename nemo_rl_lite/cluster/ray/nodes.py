"""Reserves nodes, puts them in a stable order, and checks them. Import this only inside a `ray_session`."""

import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group

from nemo_rl_lite.cluster.group import Launch
from nemo_rl_lite.cluster.placement import Placement, plan_placement
from nemo_rl_lite.cluster.ray import on_node
from nemo_rl_lite.cluster.ray.watch import task_on
from nemo_rl_lite.config.schema import ClusterConfig
from nemo_rl_lite.utils.errors import InputError, RunError, WorkerLost, summarize
from nemo_rl_lite.utils.terminal import say

PLACEMENT_SECONDS = 60
NOTICE_SECONDS = 5


def plan_nodes(config: ClusterConfig, launch: Launch) -> Placement:
    """After a lost worker, it waits for the cluster to be whole again."""
    give_up, has_said = time.monotonic() + config.node_wait_seconds, False
    while True:
        try:
            return plan_placement(config, [node["Resources"] for node in ray.nodes() if node["Alive"]])
        except InputError as lack:
            if not launch.restarting:
                raise
            if time.monotonic() > give_up:
                raise RunError(f"after cluster.node_wait_seconds={config.node_wait_seconds:g}, {lack}") from None
            if not has_said:
                say(f"Waiting up to {config.node_wait_seconds:g} s for nodes: {lack}")
            has_said = True
            time.sleep(1)


def by_address(node: dict[str, Any]) -> tuple[Any, ...]:
    """Ray's own order of nodes, and their ids, change from one start to the next."""
    return [part.zfill(4) for part in re.split("[.:]", node["NodeManagerAddress"])], node["NodeManagerHostname"]


def _check(nodes: list[dict[str, Any]], folders: tuple[Path, ...]) -> None:
    if not (others := [node for node in nodes if node["NodeID"] != ray.get_runtime_context().get_node_id()]):
        return
    problems = []
    with ExitStack() as files:
        markers = [Path(files.enter_context(tempfile.NamedTemporaryFile(dir=f, prefix=".seen-")).name) for f in folders]
        expected = on_node.versions()
        answers = [task_on(node["NodeID"], on_node.find_problems).remote(expected, markers) for node in others]
        for node, answer in zip(others, answers, strict=True):
            name = f"node {node['NodeManagerAddress']}"
            try:
                problems += [f"{name} {problem}" for problem in ray.get(answer, timeout=2 * PLACEMENT_SECONDS)]
            except RayTaskError as error:
                problems.append(f"{name} cannot run nemo_rl_lite: {str(error).strip().splitlines()[-1]}")
            except RayError as error:
                raise WorkerLost(f"{name} does not answer: {summarize(error)}") from None
    if problems:
        raise InputError("\n".join(problems))
    say(f"Nodes: {', '.join(node['NodeManagerAddress'] for node in nodes)}, with the driver's versions and folders")


@contextmanager
def reserve_nodes(whole: Placement, config: ClusterConfig, launch: Launch) -> Iterator[tuple[Any, list[int]]]:
    """Yields a placement group with one bundle a node, and its bundles' numbers in the order of their nodes."""
    bundle = {"CPU": 1.0, **({"GPU": float(whole.workers_per_node)} if whole.on_gpus else {})}
    group = placement_group([bundle] * whole.nodes, strategy="STRICT_SPREAD")
    try:
        seconds = max(PLACEMENT_SECONDS, int(config.node_wait_seconds) * launch.restarting)
        if launch.restarting and not group.wait(NOTICE_SECONDS):  # a lost node may still have been listed as alive
            say(f"Waiting up to {seconds} s for nodes: Ray has not granted {whole.nodes} x {bundle} yet")
        if not group.wait(seconds):
            free = {name: ray.available_resources().get(name, 0.0) for name in bundle}
            kind = RunError if launch.restarting else InputError
            raise kind(f"Ray did not grant {whole.nodes} x {bundle} in {seconds} s; free now: {free}")
        known = {node["NodeID"]: node for node in ray.nodes()}
        nodes = {number: known.get(id) for number, id in placement_group_table(group)["bundles_to_node_id"].items()}
        if not all(nodes.values()):
            raise WorkerLost("a node was lost while the workers were being placed")
        order = sorted(nodes, key=lambda number: by_address(nodes[number]))  # type: ignore[arg-type]
        _check([nodes[number] for number in order], launch.shared_folders)  # type: ignore[misc]
        yield group, order
    finally:
        remove_placement_group(group)
