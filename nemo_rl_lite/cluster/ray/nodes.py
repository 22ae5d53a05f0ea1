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
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from nemo_rl_lite.cluster.group import Launch
from nemo_rl_lite.cluster.placement import Placement, plan_placement
from nemo_rl_lite.cluster.ray import on_node
from nemo_rl_lite.cluster.ray.watch import task_on
from nemo_rl_lite.config.schema import ClusterConfig
from nemo_rl_lite.utils.compat import ray as ray_compat
from nemo_rl_lite.utils.errors import InputError, RunError, WorkerLost, summarize
from nemo_rl_lite.utils.terminal import say

PLACEMENT_SECONDS = 60  # to wait for resources that exist but are busy
NOTICE_SECONDS = 5  # before a restart says that it is waiting

Node = dict[str, Any]  # an entry of `ray.nodes()`


def plan_nodes(config: ClusterConfig, launch: Launch) -> Placement:
    """Plans the workers' placement on the live nodes. A restart waits for missing nodes to come back."""
    deadline = time.monotonic() + config.node_wait_seconds
    announced = False
    while True:
        resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        try:
            return plan_placement(config, resources)
        except InputError as shortage:
            if not launch.restarting:
                raise
            if time.monotonic() > deadline:
                raise RunError(f"after cluster.node_wait_seconds={config.node_wait_seconds:g}, {shortage}") from None
            if not announced:
                say(f"Waiting up to {config.node_wait_seconds:g} s for nodes: {shortage}")
                announced = True
            time.sleep(1)


def by_address(node: Node) -> tuple[list[str], str]:
    """Returns a key that sorts nodes by IP address. Ray's own order and ids change from one start to the next."""
    parts = re.split("[.:]", node["NodeManagerAddress"])
    return [part.zfill(4) for part in parts], node["NodeManagerHostname"]


@contextmanager
def reserve_nodes(whole: Placement, config: ClusterConfig, launch: Launch) -> Iterator[tuple[Any, list[int]]]:
    """Reserves a placement group with one bundle per node. Yields it, and its bundle indices in node order."""
    bundle = {"CPU": 1.0}
    if whole.on_gpus:
        bundle["GPU"] = float(whole.workers_per_node)
    group = placement_group([bundle] * whole.nodes, strategy="STRICT_SPREAD")
    try:
        _wait_until_granted(group, bundle, config, launch)
        nodes = _nodes_by_bundle(group)
        order = sorted(nodes, key=lambda index: by_address(nodes[index]))
        _check_nodes([nodes[index] for index in order], launch.shared_folders)
        yield group, order
    finally:
        remove_placement_group(group)


def _wait_until_granted(group: PlacementGroup, bundle: dict[str, float], config: ClusterConfig, launch: Launch) -> None:
    request = f"{group.bundle_count} x {bundle}"
    seconds = PLACEMENT_SECONDS
    if launch.restarting:  # a lost node may still have been listed as alive
        seconds = max(seconds, int(config.node_wait_seconds))
        if not group.wait(NOTICE_SECONDS):
            say(f"Waiting up to {seconds} s for nodes: Ray has not granted {request} yet")
    if group.wait(seconds):
        return
    available = ray.available_resources()
    free = {name: available.get(name, 0.0) for name in bundle}
    error_class = RunError if launch.restarting else InputError
    raise error_class(f"Ray did not grant {request} in {seconds} s; free now: {free}")


def _nodes_by_bundle(group: PlacementGroup) -> dict[int, Node]:
    known = {node["NodeID"]: node for node in ray.nodes()}
    node_ids = ray_compat.bundle_node_ids(group)
    if any(node_id not in known for node_id in node_ids.values()):
        raise WorkerLost("a node was lost while the workers were being placed")
    return {index: known[node_id] for index, node_id in node_ids.items()}


def _check_nodes(nodes: list[Node], folders: tuple[Path, ...]) -> None:
    """Raises unless every node has the driver's versions, and can see and write in `folders`."""
    driver_node_id = ray.get_runtime_context().get_node_id()
    others = [node for node in nodes if node["NodeID"] != driver_node_id]
    if not others:
        return
    problems = []
    with ExitStack() as files:
        markers = []
        for folder in folders:
            marker = files.enter_context(tempfile.NamedTemporaryFile(dir=folder, prefix=".seen-"))
            markers.append(Path(marker.name))
        expected = on_node.versions()
        checks = [task_on(node["NodeID"], on_node.find_problems).remote(expected, markers) for node in others]
        for node, check in zip(others, checks, strict=True):
            problems += _problems_of(node, check)
    if problems:
        raise InputError("\n".join(problems))
    addresses = ", ".join(node["NodeManagerAddress"] for node in nodes)
    say(f"Nodes: {addresses}, with the driver's versions and folders")


def _problems_of(node: Node, check: ray.ObjectRef) -> list[str]:
    name = f"node {node['NodeManagerAddress']}"
    try:
        problems = ray.get(check, timeout=2 * PLACEMENT_SECONDS)
    except RayTaskError as error:
        last_line = str(error).strip().splitlines()[-1]  # of the remote traceback
        return [f"{name} cannot run nemo_rl_lite: {last_line}"]
    except RayError as error:
        raise WorkerLost(f"{name} does not answer: {summarize(error)}") from None
    return [f"{name} {problem}" for problem in problems]
