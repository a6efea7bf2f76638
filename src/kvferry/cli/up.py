"""`kvferry up`: its options and their validation."""

import logging
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from kvferry import launch
from kvferry.cli.config import FOR_ALL, Config, engine_flags
from kvferry.cli.detached import Name
from kvferry.cli.flag_groups import with_flag_groups
from kvferry.cli.router_flags import RouterFlags
from kvferry.errors import ConfigError
from kvferry.launch.display import Display
from kvferry.launch.engines.base import flags_by_role
from kvferry.launch.ray.detached import DEFAULT_NAME, detached_fleet
from kvferry.router import Role
from kvferry.transport import TRANSPORT_CHOICES, read_choice

# Engines have these flags too. The router takes their value, unless it is given its own.
_FROM_ENGINES = (
    *("allowed_origins", "allowed_methods", "allowed_headers", "allow_credentials"),
    *("sse_keep_alive_interval", "otlp_traces_endpoint"),
)


def _check_engine(name: str) -> str:
    if name not in launch.ENGINES:
        raise typer.BadParameter(f"{name!r} is not one of {', '.join(launch.ENGINES)}")
    return name


def _check_transport(choice: str) -> str:
    try:
        read_choice(choice)
    except ConfigError as error:
        raise typer.BadParameter(str(error)) from None
    return choice


Model = Annotated[str, typer.Argument(help="A Hugging Face model, or a directory.")]
Prefill = Annotated[
    int | None, typer.Option(min=1, help="Number of prefill engines.  [default: 1]")
]
Decode = Annotated[int | None, typer.Option(min=1, help="Number of decode engines.  [default: 1]")]
Capture = Annotated[
    int,
    typer.Option(
        min=0,
        help="Number of engines that capture hidden states. Without --prefill or "
        "--decode, only these start.",
    ),
]
Layers = Annotated[
    str | None,
    typer.Option(
        metavar="2,15,last",
        help="Layers whose hidden states --capture engines return.  "
        "[default: the three that EAGLE-3 uses, and the last]",
    ),
]
Engine = Annotated[
    str,
    typer.Option(
        metavar="|".join(launch.ENGINES),
        callback=_check_engine,
        help="The inference engine to run.",
    ),
]
Transport = Annotated[
    str,
    typer.Option(
        metavar="|".join(TRANSPORT_CHOICES),
        callback=_check_transport,
        help="The KV cache transport.",
    ),
]
TrustedNetwork = Annotated[
    bool,
    typer.Option(
        "--trusted-network",
        help="Let --transport auto pick transports with unauthenticated ports, such as "
        "nixl and mooncake.",
    ),
]
LogDir = Annotated[
    Path | None,
    typer.Option(help="Where the logs go.  [default: a new temporary directory]"),
]
Demo = Annotated[
    bool, typer.Option("--demo", help="Show a chat's KV cache transfer and prefix reuse.")
]
Ray = Annotated[
    str | None,
    typer.Option(metavar="[HOST:PORT]", help="Run the engines on a Ray cluster."),
]
RayBundle = Annotated[
    str | None,
    typer.Option(
        metavar="JSON", help="Ray resources per engine.  [default: 1 CPU, 1 GPU per rank]"
    ),
]
RayWait = Annotated[
    int | None,
    typer.Option(
        min=1, max=86400, help="Seconds to wait for Ray to place the engines.  [default: 30]"
    ),
]
Detach = Annotated[
    bool,
    typer.Option(
        "--detach", help="With --ray: run on the cluster's head, until `kvferry down` is given."
    ),
]
RoleFlags = Annotated[
    list[str] | None,
    typer.Option(metavar="'FLAGS'", help="Engine flags for this role only, in quotes."),
]


@with_flag_groups
def up(
    context: typer.Context,
    model: Model = launch.DEFAULT_MODEL,
    config: Config = None,
    prefill: Prefill = None,
    decode: Decode = None,
    capture: Capture = 0,
    prefill_flags: RoleFlags = None,
    decode_flags: RoleFlags = None,
    capture_flags: RoleFlags = None,
    layers: Layers = None,
    engine: Engine = "vllm",
    transport: Transport = "auto",
    trusted_network: TrustedNetwork = False,
    log_dir: LogDir = None,
    demo: Demo = False,
    ray: Ray = None,
    ray_bundle: RayBundle = None,
    ray_wait: RayWait = None,
    detach: Detach = False,
    name: Name = DEFAULT_NAME,
    *,
    flags: RouterFlags,
) -> None:
    """Start prefill and decode engines, and a router in front of them.

    The engines run on this machine, or with --ray on a Ray cluster. They are restarted if they
    fail. Flags after `--` go to every engine and override the defaults:

    kvferry up Qwen/Qwen3-0.6B --decode 2 --decode-flags '-tp 2' -- --max-model-len 4096
    """
    serves = bool(prefill or decode or not capture)
    for_all, by_role = _engine_flags(
        context,
        engine,
        {"prefill": prefill_flags, "decode": decode_flags, "capture": capture_flags},
    )
    options = launch.UpOptions(
        model,
        prefill or int(serves),
        decode or int(serves),
        flags.host,
        flags.port,
        transport,
        log_dir,
        demo,
        for_all,
        resume=flags.resume,
        capture=capture,
        layers=layers,
        engine=engine,
        trusted_network=trusted_network,
        ray=_ray_options(ray, ray_bundle, ray_wait),
        router_workers=flags.workers,
        role_flags=by_role,
        otlp_traces_endpoint=flags.otlp_traces_endpoint,
    )
    _check(options, flags)
    options = replace(options, router=_with_engines_values(flags, options, context).options())
    if name != DEFAULT_NAME and not detach:
        raise typer.BadParameter("it needs --detach", param_hint="--name")
    if not detach:
        logging.basicConfig(level=logging.WARNING, format="router: %(message)s")
        raise typer.Exit(launch.up(options, Display(sys.stdout)))
    if options.ray is None:
        raise typer.BadParameter("it needs --ray", param_hint="--detach")
    with detached_fleet(options.ray.address, name, Display(sys.stdout)) as fleet:
        fleet.start(options)


def _engine_flags(
    context: typer.Context, engine: str, given: dict[Role, list[str] | None]
) -> tuple[list[str], dict[Role, list[str]]]:
    """Those for all engines, and those for each role. Later ones win, so the file's come first."""
    read, by_role = launch.ENGINES[engine].read_flags, {}
    for_all = read(context.obj)
    for role, texts in given.items():
        try:
            words = [word for text in texts or () for word in shlex.split(text)]
        except ValueError as error:
            raise typer.BadParameter(str(error), param_hint=f"--{role}-flags") from None
        in_file = engine_flags(context, f"{role}-flags", engine)
        by_role[role] = [*in_file, *for_all.also_in(read(in_file)), *read(words).words()]
    return [*engine_flags(context, FOR_ALL, engine), *for_all.words()], by_role


def _with_engines_values(
    flags: RouterFlags, options: launch.UpOptions, context: typer.Context
) -> RouterFlags:
    by_role = flags_by_role(options, launch.ENGINES[options.engine].read_flags)
    words: dict[str, str] = {}
    for name in _FROM_ENGINES:
        flag, source = f"--{name.replace('_', '-')}", context.get_parameter_source(name)
        if source is not None and source.name != "DEFAULT":
            continue
        for user in by_role.values():  # Decode's come after prefill's, and win.
            if (value := user.value(flag)) is not None:
                words[name] = f"{flag}={value}"
            elif user.is_on(flag):
                words[name] = flag
    parsed = context.command.make_context("up", list(words.values())).params
    return replace(flags, **{name: parsed[name] for name in words})


def _ray_options(
    address: str | None, bundle: str | None, wait_s: int | None
) -> launch.RayOptions | None:
    if address is not None:
        wanted_s = wait_s or launch.RayOptions.wait_s
        return launch.RayOptions(address or "auto", bundle or "{}", wanted_s)
    if (bundle, wait_s) != (None, None):
        raise typer.BadParameter("they need --ray", param_hint="--ray-bundle and --ray-wait")
    return None


def _check(options: launch.UpOptions, flags: RouterFlags) -> None:
    if options.layers is not None and not options.capture:
        raise typer.BadParameter("it needs --capture", param_hint="--layers")
    if options.demo and not options.prefill:
        raise typer.BadParameter("it needs prefill and decode engines", param_hint="--demo")
    if options.demo and flags.tls_cert:
        raise typer.BadParameter("it cannot be used with --tls-cert", param_hint="--demo")
    for role, words in options.role_flags.items():
        if words and not options.counts[role]:
            raise typer.BadParameter(f"it needs --{role}", param_hint=f"--{role}-flags")
