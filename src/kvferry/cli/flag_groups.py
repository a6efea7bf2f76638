"""Lets a command take a group of flags as one dataclass, where typer wants an argument for each."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Each argument whose type is a dataclass becomes a flag for each of that class's fields."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, Any] = {}
    for one in inspect.signature(command).parameters.values():
        if isinstance(one.annotation, type) and is_dataclass(one.annotation):
            groups[one.name] = one.annotation
            parameters += inspect.signature(one.annotation).parameters.values()
        else:
            parameters.append(one)

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            given = {flag: values.pop(flag) for flag in inspect.signature(group).parameters}
            values[name] = group(**given)
        command(**values)

    parameters = [one.replace(kind=one.KEYWORD_ONLY) for one in parameters]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {one.name: one.annotation for one in parameters}
    return run
