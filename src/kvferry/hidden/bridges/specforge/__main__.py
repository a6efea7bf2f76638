"""`specforge train`, with hidden states from kvferry's capture engines."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from specforge import cli, launch, launch_plan
from specforge.config import Config, load_config
from specforge.runtime.data_plane.offline_reader import OfflineManifestReader
from specforge.training import assembly

from kvferry.errors import ConfigError
from kvferry.hidden.bridges.specforge.features import FeatureSource
from kvferry.hidden.client import HiddenStateClient

_MODULE = "kvferry.hidden.bridges.specforge"


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        f"python -m {_MODULE}",
        description=f"{__doc__} All other arguments are those of `specforge`, from `train` on.",
        allow_abbrev=False,
    )
    parser.add_argument("--url", required=True, help="of the router, or of one capture engine")
    parser.add_argument("--model", help="the served model or adapter, if there are several")
    parser.add_argument("--transport", default="auto", help="auto, tcp, nixl...")
    parser.add_argument(
        "--timeout", type=float, default=300.0, help="seconds for which one sample is retried"
    )
    args, theirs = parser.parse_known_args(arguments)
    with _replacements(args):
        status: int = cli.main(theirs)
    return status


@contextmanager
def _replacements(args: argparse.Namespace) -> Iterator[None]:
    """SpecForge has no way to register a source of features. `patch` fails if a part is gone."""
    ours = [f"--{name}={value}" for name, value in vars(args).items() if value is not None]
    # For several ranks it starts torchrun, whose workers need these replacements too.
    plan = partial(
        launch_plan.build_launch_plan,
        worker_prefix=(sys.executable, "-m", _MODULE, *ours),
        torchrun_prefix=(sys.executable, "-m", "torch.distributed.run", "--no-python"),
    )
    build = assembly.build_training_run

    def build_with_source(config: Any, *, algorithm: Any) -> Any:
        source = FeatureSource(config, client, is_model_named=args.model is not None)
        with (
            patch.object(OfflineManifestReader, "__iter__", lambda it: source.references(it)),
            patch.object(launch, "LocalFeatureStore", lambda _run_id: source),
            patch.object(assembly, "_ensure_offline_vocab_mapping", source.map_vocabulary),
        ):
            return build(config, algorithm=algorithm)

    with (
        HiddenStateClient(
            args.url, args.model, transport=args.transport, timeout_s=args.timeout
        ) as client,
        patch.object(cli, "load_config", _load_as_offline),
        patch.object(launch_plan, "build_launch_plan", plan),
        patch.object(assembly, "build_training_run", build_with_source),
    ):
        yield


def _load_as_offline(path: str, overrides: list[str]) -> Any:
    """An online recipe's SGLang servers, Mooncake store and producer are not needed."""
    config = load_config(path, overrides).model_dump()
    data = config["data"]
    sources = [data.pop(name) for name in ("train_data_path", "prompts_path", "hidden_states_path")]
    data["hidden_states_path"] = next(filter(None, sources))
    for file in filter(None, (data["hidden_states_path"], data["eval_hidden_states_path"])):
        if not Path(file).is_file():
            raise ConfigError(f"{file} is not a file of conversations or of token ids")
    config["deployment"] |= {"mode": "local_colocated", "disaggregated": None}
    config["training"]["role"] = "all"
    return Config.model_validate(config)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
