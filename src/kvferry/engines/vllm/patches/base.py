"""How the patches find vLLM's private parts, and refuse a version that lacks one."""

import functools
import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import vllm
from vllm.v1.worker.worker_base import WorkerBase

from kvferry.errors import ConfigError
from kvferry.protocol.journal import read_output


def require(cls: type, *names: str) -> None:
    """Each name must be an attribute of the class, or one that its methods use."""
    for name in names:
        if not hasattr(cls, name) and name not in _names_in_methods(cls):
            raise missing_part(f"{cls.__name__}.{name}")


def missing_part(part: str) -> ConfigError:
    return ConfigError(
        f"KVFerryConnector does not support vLLM {vllm.__version__}, in which it cannot find "
        f"{part}. Upgrade kvferry, or use a version of vLLM that it was tested with"
    )


def patch_each_worker(patch: Callable[[Any], None]) -> None:
    """Call it with each worker that this process builds, before that has a model or a connector."""
    build = WorkerBase.__init__

    @functools.wraps(build)
    def build_and_patch(worker: Any, *args: Any, **kwargs: Any) -> None:
        build(worker, *args, **kwargs)
        patch(worker)

    WorkerBase.__init__ = build_and_patch


def caller_locals() -> Iterator[dict[str, Any]]:
    """The local variables of each function on this thread's stack, from the innermost.

    vLLM builds a connector inside the objects that own it, and hands it none of them.
    """
    return (frame.f_locals for frame, _ in traceback.walk_stack(inspect.currentframe()))


def find_caller(cls: type) -> Any:
    """The nearest object of this class of which a method is running, or None."""
    selves = (variables.get("self") for variables in caller_locals())
    return next((one for one in selves if isinstance(one, cls)), None)


def _names_in_methods(cls: type) -> set[str]:
    members = (member for base in cls.__mro__ for member in vars(base).values())
    methods = map(inspect.unwrap, filter(inspect.isfunction, members))
    return {name for method in methods for name in method.__code__.co_names}


def output_in(params: Any) -> list[int]:
    return read_output(((params and params.extra_args) or {}).get("kv_transfer_params"))
