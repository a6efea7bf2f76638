"""The process of a detached `up`. Its one argument is the file that has its options."""

import logging
import sys
from pathlib import Path

from kvferry.errors import ConfigError
from kvferry.launch import up
from kvferry.launch.display import Display
from kvferry.launch.ray.detached import decode_on_head


def main(path: Path) -> int:
    encoded = path.read_bytes()
    path.unlink()  # It may hold API keys.
    options = decode_on_head(encoded)
    logging.basicConfig(level=logging.WARNING, format="router: %(message)s")
    try:
        return up(options, Display(sys.stdout))
    except ConfigError as error:
        Display(sys.stderr).say(f"kvferry: {error}")
        return 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
