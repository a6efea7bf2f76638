"""The router, which makes a fleet look like one engine. It imports neither torch nor an engine.

docs/architecture.md follows one request through these packages. Imports point down the list.

workers/      several processes behind one port
server, app   the socket and the web application; `guards`, `limits` and `admin/` belong to it
backends/     all that is particular to vLLM, SGLang or capture engines
request/      one request's state, the retry loop, and the relay of its stream
fleet         what all requests share
settings      what an operator can set
telemetry/    metrics, traces, the request log, /status and the status page
discovery/    engines that join by DNS or heartbeat
scheduling/   the pool of engines, the admission queue, and the plan for each attempt. No I/O
health/       each engine's state, and the monitors that feed it
upstream/     HTTP to the engines
api/          request bodies, the four generation APIs, server-sent events and errors
tenants       the API keys that have a share of the fleet
plugins       backends and policies that other packages add
native/       C, which relays a stream's tokens and checks a whole body
"""

from kvferry.router.app import Router
from kvferry.router.health.engine import Engine, Role
from kvferry.router.health.probing import Probing
from kvferry.router.scheduling.pool import Pool
from kvferry.router.server import listen, load_tls, local_url, on_stop_signals, serving
from kvferry.router.settings import Settings
from kvferry.router.tenants import Tenant

__all__ = [
    "Engine",
    "Pool",
    "Probing",
    "Role",
    "Router",
    "Settings",
    "Tenant",
    "listen",
    "load_tls",
    "local_url",
    "on_stop_signals",
    "serving",
]
