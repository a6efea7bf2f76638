"""The command by which the main process starts a worker."""

import sys

from kvferry.router.workers.worker import main

main(*map(int, sys.argv[1:]))
