"""The connection to Ray, and the placement groups and actors that `up` holds there.

None of them is detached, so Ray ends the actors and frees their bundles even if `up` is killed.
"""

import importlib.util
import logging
import os
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from kvferry.errors import ConfigError
from kvferry.launch.display import Display
from kvferry.launch.engines import ENGINES
from kvferry.launch.engines.vllm import is_cpu_build
from kvferry.launch.machine import Machine
from kvferry.launch.options import RayOptions, UpOptions
from kvferry.launch.process import EngineLauncher
from kvferry.launch.ray import resources
from kvferry.launch.ray.actor import EngineActor
from kvferry.router import Pool

_CONNECT_TIMEOUT_S = 5.0
_QUIET_WAIT_S = 3.0


class RayDeployment:
    """The engines that `up` runs on Ray. Bad options raise ConfigError here, before connecting."""

    def __init__(self, options: UpOptions, settings: RayOptions, env: Mapping[str, str]) -> None:
        options = with_absolute_model(options)
        self._options, self._settings, self._env = options, settings, env
        self._given = resources.read_bundle(settings.bundle)
        self.plans = ENGINES[options.engine].plan_engines(options, Machine(cores=1), {})
        self._address = choose_address(settings.address, env)
        self.hardware, self.on_gpus = "a Ray cluster", False
        require_ray()

    @contextmanager
    def launchers(self, display: Display) -> Iterator[tuple[Pool, Sequence[EngineLauncher]]]:
        """The router's pool of engines, and for each plan a launcher that keeps it up to date."""
        with connected(self._address):
            import ray

            from kvferry.launch.ray.process import RayLauncher

            on_gpus = "GPU" in ray.cluster_resources() and not is_cpu_build(self._env)
            bundles = [resources.choose_bundle(p.ranks, self._given, on_gpus) for p in self.plans]
            self.hardware = f"a Ray cluster, {resources.describe_each(bundles)}"
            self.on_gpus = any("GPU" in bundle for bundle in bundles)
            pool, launchers, groups = Pool(), [], self._reserve(bundles, display)
            for plan, bundle, group in zip(self.plans, bundles, groups, strict=True):
                request = resources.make_request(self._options, plan.role, self._env, bundle)
                launchers.append(
                    RayLauncher(plan, request, _make_actor(group, bundle), pool, display)
                )
            yield pool, launchers

    def _reserve(self, bundles: list[resources.Bundle], display: Display) -> list[Any]:
        """A group for each engine. Ray moves the lost bundles of one group all or not at all."""
        import ray

        groups: list[Any] = [None] * len(bundles)
        for at in resources.largest_first(bundles):
            try:
                groups[at] = ray.util.placement_group([bundles[at]])
            except (ValueError, ray.exceptions.RaySystemError) as error:
                wanted = resources.describe(bundles[at])
                raise ConfigError(f"Ray refuses {wanted}: {error}") from None
        pending = [group.ready() for group in groups]
        wait_s = self._settings.wait_s
        _, pending = ray.wait(pending, num_returns=len(pending), timeout=min(wait_s, _QUIET_WAIT_S))
        if pending and wait_s > _QUIET_WAIT_S:
            display.say(f"Waiting up to {wait_s:g} s for Ray to place the engines.")
            _, pending = ray.wait(pending, num_returns=len(pending), timeout=wait_s - _QUIET_WAIT_S)
        # `ready` also needs a worker to have started, which a busy node is slow to do.
        placed = sum(ray.util.placement_group_table(one)["state"] == "CREATED" for one in groups)
        if placed < len(groups):
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            raise ConfigError(resources.explain_shortage(bundles, placed, nodes))
        return groups


def with_absolute_model(options: UpOptions) -> UpOptions:
    """Actors have other working directories."""
    is_local = Path(options.model).exists()
    return replace(options, model=os.path.abspath(options.model)) if is_local else options


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise ConfigError(
            f"Ray is not installed for {sys.executable}. "
            "Install the cluster's version in this environment: `pip install ray==VERSION`."
        )


def choose_address(given: str, env: Mapping[str, str]) -> str:
    address = env.get("RAY_ADDRESS") or given if given == "auto" else given
    if address != "auto" and _split_address(address) is None:
        raise ConfigError(
            f"{address!r} is not the HOST:PORT of a Ray cluster's head. "
            "Run `up` on one of the cluster's nodes: the router must reach the engines."
        )
    return address


def _split_address(address: str) -> tuple[str, int] | None:
    try:
        parts = urlsplit(f"//{address}")
        is_plain = parts.netloc == address
        return (parts.hostname, parts.port) if is_plain and parts.hostname and parts.port else None
    except ValueError:
        return None


@contextmanager
def connected(address: str) -> Iterator[None]:
    # Ray reads this on import. By default it asks a head that has gone for minutes.
    os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "1")
    import ray

    try:
        if head := _split_address(address):  # Quicker than Ray, and it names the cause.
            socket.create_connection(head, _CONNECT_TIMEOUT_S).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # Ray has many, and one for a wrong token.
        raise ConfigError(
            f"cannot join the Ray cluster at {address}: {str(error).rstrip('.')}. "
            "Run `up` on a machine that has joined it with `ray start`."
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


def _make_actor(group: Any, bundle: resources.Bundle) -> Any:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    options = {
        "num_cpus": bundle.get("CPU", 0),
        "num_gpus": bundle.get("GPU", 0),
        "max_restarts": -1,
        "scheduling_strategy": PlacementGroupSchedulingStrategy(group, 0),
        "enable_task_events": False,  # The calls for the log would crowd out other jobs' events.
    }
    return ray.remote(EngineActor).options(**options).remote()
