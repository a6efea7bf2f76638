"""Turn `speculators`' settings into a transfer."""

import argparse
from typing import Any

from hs_connectors import HiddenStatesBackend
from speculators import SpeculatorModelConfig
from speculators.models.utils import get_verifier_config, resolve_target_layer_ids

from kvferry.hidden.bridges.speculators.transfer import KVFerryTransfer
from kvferry.hidden.client import HiddenStateClient

NAME = "kvferry"


class KVFerryBackend(HiddenStatesBackend):
    @staticmethod
    def add_train_args(parser: argparse.ArgumentParser) -> None:
        # No flag takes a secret: speculators saves its flags beside every checkpoint.
        parser.add_argument(
            "--kvferry-model",
            help="The name that the engines serve the verifier under, if it is not "
            "--verifier-name-or-path.",
        )
        parser.add_argument("--kvferry-transport", default="auto", help="auto, tcp, nixl...")
        parser.add_argument(
            "--kvferry-timeout-s",
            type=float,
            default=300.0,
            help="How long one sample is retried before training stops. Default: 300.",
        )

    @staticmethod
    def add_launch_args(parser: argparse.ArgumentParser) -> None:
        """The engine needs none."""

    @staticmethod
    def from_train_args(args: argparse.Namespace, data_path: str) -> KVFerryTransfer:
        # speculators reads backends' flags once. If it did so before this import, ours are absent.
        parser = argparse.ArgumentParser()
        KVFerryBackend.add_train_args(parser)
        args = parser.parse_args([], argparse.Namespace(**vars(args)))
        client = HiddenStateClient(
            args.vllm_endpoint,
            model=args.kvferry_model or args.verifier_name_or_path,
            transport=args.kvferry_transport,
            timeout_s=args.kvferry_timeout_s,
        )
        return KVFerryTransfer(client, data_path, _layer_ids(args))

    @staticmethod
    def build_kv_transfer_config(args: argparse.Namespace) -> dict[str, Any]:
        return {"kv_connector": "KVFerryConnector", "kv_role": "kv_producer"}


HiddenStatesBackend.register(NAME)(KVFerryBackend)


def _layer_ids(args: argparse.Namespace) -> list[int]:
    """The draft's input layers, then the last, from which the trainer rebuilds the logits."""
    verifier, trust = args.verifier_name_or_path, args.trust_remote_code
    last = get_verifier_config(verifier, trust_remote_code=trust).num_hidden_layers
    if args.speculator_type == "mtp":
        return [last, last]
    named = (
        _saved_layer_ids(args.from_pretrained) if args.from_pretrained else args.target_layer_ids
    )
    # Ascending, whatever order they were named in: that is how vLLM will feed the draft.
    return [*sorted(resolve_target_layer_ids(named, verifier, trust_remote_code=trust)), last]


def _saved_layer_ids(draft: str) -> Any:
    config = SpeculatorModelConfig.from_pretrained(draft)
    if hasattr(config, "eagle_aux_hidden_state_layer_ids"):
        return config.eagle_aux_hidden_state_layer_ids
    return config.aux_hidden_state_layer_ids
