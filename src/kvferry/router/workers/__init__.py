"""One router on several cores: `kvferry router --workers N`.

Nearly all of a router's time goes into bodies and streams, and nearly all that its requests share
is in the decisions about them. So the two are split.

The main process is an ordinary `Router` that serves no client. It alone probes and discovers
engines, and it has the only queue, scheduler, limits, metrics and request log. Nothing is merged or
divided by N, and a worker's death loses no count. It accepts each connection, and passes it to the
worker that has the fewest.

A worker runs the ordinary request path, from parsing to the last token, against a copy of the pool.
It waits for the main process twice: to be let in, and for each plan. It only reports the rest. Each
thing that it is given has an id, so that the main process can take all back if the worker dies.

supervisor  starts, watches and stops the workers, and gives them connections
session     the main process's end of one worker's channel
worker      a worker's process and application
fleet       a worker's stand-ins for the queue, scheduler and telemetry
mirror      keeps the workers' copies of the engines up to date
budget      the retry budget, which is the only state in shared memory
messages    what the processes tell each other, over `channel`
"""

from kvferry.router.workers.supervisor import MAX_WORKERS, serving

__all__ = ["MAX_WORKERS", "serving"]
