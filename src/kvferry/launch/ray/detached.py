"""`kvferry up --ray` in a detached actor, where its router and engines outlive whoever started it.

The actor is on the head. The router then keeps its address, and is lost only with a node that the
cluster cannot do without anyway.
"""

import asyncio
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from kvferry.errors import ConfigError
from kvferry.launch.display import Display
from kvferry.launch.options import RayOptions, UpOptions
from kvferry.launch.process import REAPER_COMMAND, LocalProcess, describe_exit
from kvferry.launch.ray import resources
from kvferry.launch.ray.actor import SHELL_WRAPPER, PollResult, poll_log
from kvferry.launch.ray.cluster import choose_address, connected, require_ray, with_absolute_model

DEFAULT_NAME = "default"

_NAMESPACE = "kvferry"
_ON_THE_HEAD = {"node:__internal_head__": 0.001}
_SERVING = b"\nServing at "
_UP = (sys.executable, "-P", "-m", "kvferry.launch.ray")


class UpActor:
    """Runs `up` once, and keeps its output."""

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile("ab+")  # noqa: SIM115 (it is read after the exit)
        self._process: LocalProcess | None = None
        self._exited: asyncio.Task[str] | None = None

    async def start(self, options: bytes, sent: Mapping[str, str]) -> None:
        import ray

        # Not on the command line, where every user of the head could read the API keys.
        with tempfile.NamedTemporaryFile(prefix="kvferry-", delete=False) as file:
            file.write(options)
        # `up` passes these on, so the head's own devices must not win.
        env = {**os.environ, **sent}
        env["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
        reaper = await asyncio.create_subprocess_exec(
            *(*SHELL_WRAPPER, *REAPER_COMMAND, *_UP, file.name),
            env=env,
            stdin=asyncio.subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )
        self._process = LocalProcess(reaper)
        self._exited = asyncio.create_task(self._process.wait())

    async def is_running(self) -> bool:
        return self._process is not None and self._process.exit_reason is None

    async def poll(self, offset: int) -> PollResult:
        if self._exited is None:
            return PollResult(b"", "was never started")
        return await poll_log(self._log, offset, self._exited)

    async def terminate(self) -> int:
        """Return the length of the log so far."""
        length = os.fstat(self._log.fileno()).st_size
        if self._process is not None:
            self._process.terminate()
        return length


class DetachedUp:
    """One named `up` on the connected cluster. An action that fails raises ConfigError."""

    def __init__(self, name: str, display: Display) -> None:
        self._name, self._display = name, display

    def start(self, up: UpOptions) -> None:
        """Return once it serves, or has failed to."""
        import ray

        options = {"num_cpus": 0, "resources": _ON_THE_HEAD, "enable_task_events": False}
        options |= {"name": self._name, "namespace": _NAMESPACE, "lifetime": "detached"}
        if (old := self._find()) is not None:
            if ray.get(old.is_running.remote()):
                raise ConfigError(f"{self._name!r} is already running. Stop it, or give --name.")
            ray.kill(old)
        actor = ray.remote(UpActor).options(**options).remote()
        ray.get(actor.start.remote(encode_for_head(up), resources.forwarded(os.environ)))
        log = b""
        while _SERVING not in log:
            result = self._show(actor, len(log))
            log += result.log
            if result.exit_reason is not None:
                ray.kill(actor)
                raise ConfigError(f"`up` {result.exit_reason}")
        self._display.say("That is on the cluster's head. It runs on until `kvferry down`.")

    def logs(self) -> None:
        actor, offset = self._get(), 0
        while (result := self._show(actor, offset)).log and result.exit_reason is None:
            offset += len(result.log)
        if result.exit_reason is not None:
            raise ConfigError(f"`up` {result.exit_reason}")

    def stop(self) -> None:
        """Return once the requests have finished and the engines have stopped."""
        import ray

        actor = self._get()
        offset = ray.get(actor.terminate.remote())
        while (result := self._show(actor, offset)).exit_reason is None:
            offset += len(result.log)
        ray.kill(actor)
        if result.exit_reason != describe_exit(0):
            raise ConfigError(f"`up` {result.exit_reason}")

    def _show(self, actor: Any, offset: int) -> PollResult:
        import ray

        result: PollResult = ray.get(actor.poll.remote(offset))
        self._display.write(result.log.decode(errors="replace"))
        return result

    def _find(self) -> Any:
        import ray

        try:
            return ray.get_actor(self._name, _NAMESPACE)
        except ValueError:
            return None

    def _get(self) -> Any:
        if (actor := self._find()) is None:
            raise ConfigError(f"this cluster has no fleet named {self._name!r}")
        return actor


def encode_for_head(options: UpOptions) -> bytes:
    """The actor has another working directory, and knows its cluster."""
    options = replace(options, ray=replace(options.ray or RayOptions(), address="auto"))
    return msgspec.msgpack.encode(  # JSON has no infinite timeout.
        with_absolute_model(options), enc_hook=lambda path: str(Path(path).absolute())
    )


def decode_on_head(encoded: bytes) -> UpOptions:
    return msgspec.msgpack.decode(encoded, type=UpOptions, dec_hook=lambda _, text: Path(text))


@contextmanager
def detached_fleet(address: str, name: str, display: Display) -> Iterator[DetachedUp]:
    if not name:
        raise ConfigError("--name must not be empty")
    address = choose_address(address, os.environ)
    require_ray()
    with connected(address):
        from ray.exceptions import RayError

        try:
            yield DetachedUp(name, display)
        except RayError as error:
            raise ConfigError(
                f"the actor on the head failed. It needs this version of kvferry. Ray says: {error}"
            ) from None
