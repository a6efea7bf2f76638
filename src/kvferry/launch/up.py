"""`kvferry up`: a router in this process, and engines below it or on a Ray cluster."""

import asyncio
import logging
import os
import secrets
import socket
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from logging.handlers import RotatingFileHandler
from pathlib import Path

import uvloop

from kvferry.errors import ConfigError
from kvferry.launch.demo import run_demo
from kvferry.launch.display import Display
from kvferry.launch.engines import ENGINES
from kvferry.launch.engines.base import flags_by_role
from kvferry.launch.engines.vllm import SHUTDOWN_TIMEOUT_S
from kvferry.launch.options import UpOptions
from kvferry.launch.process import LocalDeployment
from kvferry.launch.ray.cluster import RayDeployment
from kvferry.launch.supervisor import EngineFailed, Supervisor
from kvferry.router import Router, listen, load_tls, on_stop_signals, workers
from kvferry.router.telemetry.request_log import log_requests_to
from kvferry.transfer import Canceller
from kvferry.transfer.secret import VARIABLE as SECRET_VARIABLE
from kvferry.transfer.secret import is_loopback, load_secret
from kvferry.transport import unused_rdma

_PROGRESS_S = 0.25
_EXIT_MARGIN_S = 15
_REQUEST_LOG_BYTES = 64 << 20


def up(options: UpOptions, display: Display) -> int:
    """Serve until a signal and return 0, or return 1 if the engines cannot run.

    Bad options raise ConfigError before any engine starts.
    """
    secret, options = _choose_secret(options, display), _with_router_settings(options)
    env = {**os.environ, **({SECRET_VARIABLE: secret} if secret else {})}
    deployment = (
        RayDeployment(options, options.ray, env) if options.ray else LocalDeployment(options, env)
    )
    with ExitStack() as stack:
        listener = stack.enter_context(listen(options.host, options.port))
        log_dir = _make_log_dir(options.log_dir)
        pool, launchers = stack.enter_context(deployment.launchers(display))
        canceller = stack.enter_context(Canceller(secret))
        supervisors = [
            Supervisor(plan, log_dir, display, launcher=launcher)
            for plan, launcher in zip(deployment.plans, launchers, strict=True)
        ]
        router = options.router.make_router(pool, canceller.cancel, secret)
        log_requests_to(stack.enter_context(closing(_request_log(log_dir))))
        fleet = " and ".join(f"{count} {role}" for role, count in options.counts.items() if count)
        display.say(f"Starting {fleet} engines for {options.model} on {deployment.hardware}.")
        display.say(f"Logs: {log_dir}")
        if (key := options.router.settings.api_key) and key == env.get("KVFERRY_API_KEY"):
            display.say("Clients must send the key that is in KVFERRY_API_KEY.")
        transport = ENGINES[options.engine].chosen_transport(options, env)
        if deployment.on_gpus and (cost := unused_rdma(*transport)):
            display.say(f"Note: {cost}. With `up`, that setting is --trusted-network.")
        return uvloop.run(_Run(options, supervisors, router, listener, display).main())


def _choose_secret(options: UpOptions, display: Display) -> str | None:
    """None means that each process reads the user's key file, and keeps to loopback."""
    if given := os.environ.get(SECRET_VARIABLE):
        return given
    if options.capture:
        if options.ray or not is_loopback(options.host):
            raise ConfigError(f"trainers on other hosts need a secret: set {SECRET_VARIABLE}")
        return None
    if options.ray:  # The key file stays on this host.
        if options.router.heartbeats and not options.router.allow_unsigned:
            raise ConfigError(f"engines that register need the secret: set {SECRET_VARIABLE}")
        return secrets.token_hex(32)
    if options.router.heartbeats:  # Only then is the user told that other hosts need a secret.
        return None
    try:  # With the key file's, this user's other commands control the fleet.
        key = load_secret().key
    except ConfigError as error:  # Such as a read-only home. The fleet serves all the same.
        display.say(f"Note: commands such as `kvferry drain` cannot control this fleet: {error}.")
        return secrets.token_hex(32)
    return None if b"\0" in key else os.fsdecode(key)  # No variable can hold a NUL.


def _engine_values(options: UpOptions, flag: str) -> list[str | None]:
    """The flag's value for each role."""
    by_role = flags_by_role(options, ENGINES[options.engine].read_flags)
    return [flags.value(flag) for flags in by_role.values()]


def _with_router_settings(options: UpOptions) -> UpOptions:
    """Fit the router's settings to the engines."""
    key, *others = set(_engine_values(options, "--api-key"))
    if others:
        raise ConfigError("all engines must have the same --api-key: give it after `--`")
    if options.router.tls:
        load_tls(*options.router.tls)
    settings = options.router.settings
    is_guarded = bool(settings.api_key or settings.tenants)
    # Without a key of its own, the router passes each client's on to vLLM. It cannot use an SGLang
    # engine in that way, and must then guard the engine's key itself.
    if key and options.engine == "sglang" and not is_guarded:
        settings, is_guarded = replace(settings, api_key=key), True
    if options.engine == "vllm":
        key = key or os.environ.get("VLLM_API_KEY")
    # KVFERRY_ENGINE_KEY may be set for other commands. An open router would lend it to everyone.
    if key:
        settings = replace(settings, engine_key=key if is_guarded else None)
    settings = replace(settings, resume=settings.resume and options.resume)
    return replace(options, router=replace(options.router, settings=settings))


def _request_log(log_dir: Path) -> logging.Handler:
    path = log_dir / "requests.log"
    return RotatingFileHandler(path, maxBytes=_REQUEST_LOG_BYTES, backupCount=1, delay=True)


def _make_log_dir(chosen: Path | None) -> Path:
    try:
        if chosen is None:
            return Path(tempfile.mkdtemp(prefix="kvferry-"))
        chosen.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot make the log directory: {error}") from None
    return chosen.absolute()


@dataclass
class _Run:
    """The event loop's part of `up`: start the engines, serve, and stop them on a signal."""

    options: UpOptions
    supervisors: Sequence[Supervisor]
    router: Router
    listener: socket.socket
    display: Display

    def __post_init__(self) -> None:
        self._tasks: list[asyncio.Task[None]] = []
        self._stop = asyncio.Event()
        self._given_up = 0
        self._status = 0

    async def main(self) -> int:
        on_stop_signals(self._on_signal)
        # A client that waits for /health then gets a handoff with its first request.
        self.router.accepting = False
        try:
            count, own = self.options.router_workers, self.options.router
            async with workers.serving(
                self.router, self.listener, count, self._stop.set, own.grace_s, own.tls
            ):
                starting = asyncio.create_task(self._start_engines())
                starting.add_done_callback(self._on_task_done)
                await self._stop.wait()
                starting.cancel()
            await self._stop_engines()
        finally:
            self._kill_engines()
            await asyncio.gather(*self._tasks, return_exceptions=True)
        return self._status

    async def _start_engines(self) -> None:
        for wave in sorted({supervisor.plan.wave for supervisor in self.supervisors}):
            starting = [one for one in self.supervisors if one.plan.wave == wave]
            for supervisor in starting:
                self._tasks.append(asyncio.create_task(self._supervise(supervisor)))
                self._tasks[-1].add_done_callback(self._on_task_done)
            await self._show_progress(starting)
        self.router.accepting = True
        url = self.options.router.url(self.listener)
        if self.options.demo:
            engines = self.router.pool.engines
            decode_urls = [e.url for e in engines if e.role == "decode"]
            await run_demo(url, [e.url for e in engines], decode_urls, self._key(), self.display)
        self.display.say(
            f"Serving at {url}/v1, with a status page at {url}/. Press Ctrl-C to stop."
        )

    def _key(self) -> str | None:
        """One with which a client is served."""
        settings = self.options.router.settings
        keys = [settings.api_key, *(tenant.key for tenant in settings.tenants)]
        keys += [*_engine_values(self.options, "--api-key"), os.environ.get("VLLM_API_KEY")]
        return next(filter(None, keys), None)

    async def _show_progress(self, supervisors: Sequence[Supervisor]) -> None:
        began_s = time.monotonic()
        shown: set[str] = set()
        while starting := [one for one in supervisors if not one.started.is_set()]:
            stages = [f"{one.plan.name}: {one.log.stage()}" for one in starting]
            clock = f"[{time.monotonic() - began_s:3.0f} s]"
            if self.display.live:
                self.display.progress(f"{clock} {' | '.join(stages)}")
            else:
                for stage in (stage for stage in stages if stage not in shown):
                    self.display.say(f"{clock} {stage}")
                shown.update(stages)
            await asyncio.sleep(_PROGRESS_S)

    async def _supervise(self, supervisor: Supervisor) -> None:
        try:
            await supervisor.run()
        except EngineFailed as failure:
            self._given_up += 1
            if self.router.accepting and self._given_up < len(self.supervisors):
                self.display.say(f"{failure}\nContinuing without {supervisor.plan.name}.")
            elif not self._stop.is_set():
                self._fail(str(failure))

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) is not None:
            self._fail(f"internal error: {error!r}")

    def _fail(self, message: str) -> None:
        self.display.end_progress()
        Display(sys.stderr).say(f"kvferry: {message}")
        self._status = 1
        self._stop.set()
        self._kill_engines()

    def _on_signal(self) -> None:
        if self._stop.is_set() or not self.router.accepting:
            self.display.say("Stopping now.")
            self._kill_engines()
        else:
            self.display.say("Stopping once requests in flight end. Ctrl-C again stops at once.")
        self._stop.set()

    async def _stop_engines(self) -> None:
        for supervisor in self.supervisors:
            supervisor.stop()
        timeout_s = SHUTDOWN_TIMEOUT_S
        with suppress(ValueError):
            given = _engine_values(self.options, "--shutdown-timeout")
            timeout_s = max(int(one or SHUTDOWN_TIMEOUT_S) for one in given)
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout_s + _EXIT_MARGIN_S)

    def _kill_engines(self) -> None:
        for task in self._tasks:
            # Cancelled twice, a supervisor would stop waiting for its processes to end.
            if not task.cancelling():
                task.cancel()
