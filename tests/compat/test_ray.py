"""Checks each use of Ray's private API against the installed Ray."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from nemo_rl_lite.cluster.ray.session import ray_session
from nemo_rl_lite.utils.compat import ray as ray_compat

# Prints the address that Ray would bind to. The stub stands in for Ray's look-up of a route to a public address.
PRINT_ADDRESS = """
import contextlib, sys
import ray
from nemo_rl_lite.utils.compat.ray import on_loopback

assert callable(ray._private.services.node_ip_address_from_perspective)
ray._private.services.node_ip_address_from_perspective = lambda *_: "routable"
with on_loopback() if sys.argv[1] == "patched" else contextlib.nullcontext():
    print(ray.util.get_node_ip_address())
"""
# Prints how many workers the raylet has started. `ray.init` waits for those that it starts ahead.
COUNT_WORKERS = """
from nemo_rl_lite.cluster.ray.session import ray_session
from nemo_rl_lite.utils.compat.ray import session_dir

with ray_session(None):
    print(len(list(session_dir().glob("logs/python-core-worker-*"))))
"""


def python(code, *arguments, variables=()):
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | dict(variables)
    return subprocess.check_output([sys.executable, "-c", code, *arguments], env=env, text=True, timeout=60).strip()


@pytest.fixture(scope="module")
def ray():
    with ray_session(None):
        import ray

        yield ray


@pytest.fixture
def actor(ray):
    @ray.remote(num_cpus=0)
    class Holder:
        value = 7

    return Holder.remote()


def error_after_death(ray, actor):
    """Returns what a call that outlasts the actor raises."""
    with pytest.raises(ray.exceptions.ActorDiedError) as caught:
        ray.get(ray_compat.apply_on(actor, lambda _: signal.pause()), timeout=60)
    return caught.value


def test_importing_the_module_does_not_import_ray():
    assert python("import sys, nemo_rl_lite.utils.compat.ray; print('ray' in sys.modules)") == "False"


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere Ray is on loopback by default")
@pytest.mark.parametrize(
    ("mode", "variables", "address"),
    [("stock", {}, "routable"), ("stock", ray_compat.LOOPBACK_ENV, "127.0.0.1"), ("patched", {}, "127.0.0.1")],
    ids=["neither", "the variable", "the patch"],
)
def test_the_variable_and_the_patch_each_keep_ray_on_loopback(mode, variables, address):
    assert python(PRINT_ADDRESS, mode, variables=variables) == address


def test_no_worker_is_started_before_one_is_needed():
    assert python(COUNT_WORKERS) == "0"


def test_the_api_server_is_not_started(ray):
    from ray._private import ray_constants, worker

    started = worker._global_node.all_processes
    assert ray_constants.PROCESS_TYPE_RAYLET in started
    assert ray_constants.PROCESS_TYPE_DASHBOARD not in started


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux kills them with the driver")
def test_rays_processes_are_outside_the_drivers_process_group(ray):
    children = [child for child in psutil.Process().children() if child.name() in ("raylet", "gcs_server")]
    assert len(children) == 2
    assert os.getpgid(0) not in [os.getpgid(child.pid) for child in children]


def test_the_patches_are_undone_after_an_error(ray):
    from ray._private import node, services

    before = (node.Node.start_api_server, services.ConsolePopen)
    with pytest.raises(KeyError), ray_compat.without_api_server(), ray_compat.in_own_process_groups():
        raise KeyError
    assert (node.Node.start_api_server, services.ConsolePopen) == before


def test_the_session_dir_holds_rays_logs_for_the_driver_and_for_an_actor(ray, actor):
    folder = ray_compat.session_dir()
    assert Path(folder, "logs/raylet.out").exists()
    assert ray.get(ray_compat.apply_on(actor, lambda _: ray_compat.session_dir())) == folder


def test_each_bundle_has_its_nodes_id(ray):
    group = ray.util.placement_group([{"CPU": 0.1}] * 2)
    assert group.wait(60)
    node_id = ray.get_runtime_context().get_node_id()
    assert ray_compat.bundle_node_ids(group) == {0: node_id, 1: node_id}
    ray.util.remove_placement_group(group)


def test_a_function_is_applied_to_the_actors_instance(ray, actor):
    assert ray.get(ray_compat.apply_on(actor, lambda holder: holder.value)) == 7
    assert ray.get(ray_compat.apply_on(actor, lambda holder, *args: (holder.value, args), 1, "a")) == (7, (1, "a"))


def test_a_ping_succeeds_while_the_actor_lives_and_fails_after(ray, actor):
    ray.get(ray_compat.ping(actor))
    ray.kill(actor)
    error_after_death(ray, actor)
    with pytest.raises(ray.exceptions.ActorDiedError):
        ray.get(ray_compat.ping(actor))


def test_sigkill_is_an_exit_without_notice(ray, actor):
    pid = ray.get(ray_compat.apply_on(actor, lambda _: os.getpid()))
    os.kill(pid, signal.SIGKILL)
    assert ray_compat.exited_without_notice(error_after_death(ray, actor))


def test_a_kill_through_ray_has_a_cause_of_one_line_without_the_actors_details(ray, actor):
    ray.get(ray_compat.ping(actor))
    ray.kill(actor)
    error = error_after_death(ray, actor)
    cause = ray_compat.cause_of_death(error)
    assert not ray_compat.exited_without_notice(error)
    assert "ray.kill" in cause
    assert "\n" not in cause
    assert error.actor_id not in cause
