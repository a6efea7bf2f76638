"""`speculators train` with the kvferry backend, which it has no entry point to find."""

import sys

from speculators.train.cli import main as train
from speculators.train.config import TrainConfig

from kvferry.hidden.bridges.speculators.backend import NAME


def main(arguments: list[str]) -> None:
    train(TrainConfig.resolve(["--hidden-states-backend", NAME, *arguments]))


if __name__ == "__main__":
    main(sys.argv[1:])
