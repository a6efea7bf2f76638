"""`--config`: a YAML file whose keys are a command's flags, as vLLM's is.

Its values become the flags' defaults, so the command line wins. They are read as the text that was
typed, since YAML would make a number of the key 0123. No message shows a line: it may hold a key.
"""

import difflib
import os
import re
import shlex
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from kvferry.cli.router_flags import RouterFlags
from kvferry.cli.yaml_values import (
    BOOLEANS,
    as_bool,
    as_json,
    as_text,
    as_texts,
    expanded_size,
    is_empty,
    merged_pairs,
)
from kvferry.errors import ConfigError
from kvferry.launch import ENGINES
from kvferry.launch.engines.flags import spell_flag
from kvferry.router.health.engine import ROLES

MAX_FILE_BYTES = 1 << 20
FOR_ALL = "engine-flags"

_SECTIONS = (FOR_ALL, *(f"{role}-flags" for role in ROLES))
_NO_BREAK_SPACE = "\xa0"  # Text that is pasted from a web page has them.
_RETYPE = "The file has no-break spaces: replace them with ordinary ones"
# What is left of a line after a mistake in it is cut off.
_KEY = re.compile(r"[\w.+-]*")
# Among an engine's flags, only this tells a path from other text. LoRA's come as `name=path`.
_RELATIVE = re.compile(r"^([^=]*=)?(?=\.\.?/)")


@dataclass
class ConfigFile:
    """One file. Each mistake in it raises ConfigError, with its path and line."""

    path: Path
    _sections: dict[str, yaml.Node] = field(default_factory=dict)

    def read(self, context: typer.Context) -> dict[str, Any]:
        """The defaults of the command's parameters."""
        params = {
            flag.lstrip("-"): param
            for param in context.command.params
            for flag in (*param.opts, *param.secondary_opts)
            if param.name != "config"
        }
        has_engines = "decode-flags" in params
        known = {*params, *(_SECTIONS if has_engines else ())}
        defaults: dict[str, Any] = {}
        for key, key_node, node in self._items(self._compose()):
            if key not in known:
                raise self._unknown(key_node, known, has_engines)
            if key in _SECTIONS:
                self._sections[key] = node
            elif (name := str(params[key].name)) in defaults:
                raise self._error(key_node, f"`{key}` sets what an earlier line has set")
            else:
                with self._at(key_node, key):
                    defaults[name] = self._default(context, params[key], key, node)
        return defaults

    def engine_flags(self, section: str, engine: str) -> list[str]:
        """The words of one section: flags as in the engine's own file, or as on a command line."""
        if (node := self._sections.get(section)) is None or is_empty(node):
            return []
        read, words = ENGINES[engine].read_flags, []
        if not isinstance(node, yaml.MappingNode):
            with self._at(node, section):
                given = _split(node.value) if isinstance(node.value, str) else as_texts(node)
                return read(list(map(self._anchored, given))).words()
        for_all = read([] if section == FOR_ALL else self.engine_flags(FOR_ALL, engine))
        for key, key_node, value in self._items(node):
            with self._at(key_node, key):
                own = spell_flag(engine, key, self._engine_value(key, value))
                if not own and for_all.has(f"--{key}"):
                    raise ValueError("it cannot be turned off, so set it only for the other roles")
                words += read(own).words()
        return words

    def _compose(self) -> yaml.Node:
        try:
            with self.path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
            if len(data) > MAX_FILE_BYTES:
                raise ConfigError(f"{self.path} is longer than {MAX_FILE_BYTES} bytes")
            if (root := yaml.compose(data, yaml.SafeLoader)) is None:
                raise ConfigError(f"{self.path} is empty")
            if expanded_size(root, {}) > 2 * MAX_FILE_BYTES:
                raise ConfigError(f"{self.path} is too long once its aliases are expanded")
        except OSError as error:
            raise ConfigError(f"cannot read {self.path}: {error.strerror}") from None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            problem = re.sub(r""" (['"])(?!<|\\)\S{2,}\1""", "", error.problem or "")
            if (start := error.context_mark) and start.line + 1 < line:
                problem += f", in what begins on line {start.line + 1}"
            if r"'\t'" in problem:
                problem += ". Indent with spaces, not tabs"
            elif _NO_BREAK_SPACE.encode() in data:
                problem += f". {_RETYPE}"
            raise ConfigError(f"{self.path}, line {line}: this is not YAML: {problem}") from None
        except yaml.YAMLError:
            raise ConfigError(f"{self.path} is not text in UTF-8: save it so") from None
        except RecursionError:
            raise ConfigError(f"{self.path} is nested too deeply, or contains itself") from None
        return typing.cast(yaml.Node, root)

    def _items(self, node: yaml.Node) -> list[tuple[str, yaml.Node, yaml.Node]]:
        """Each key in its usual spelling, with its own node and its value's."""
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, "expected lines such as `port: 8000`, with a space after `:`")
        seen: set[str] = set()
        for key_node, _ in node.value:
            if (key := _spelling(key_node)) in seen:
                raise self._error(key_node, f"`{_shown(key)}` is given twice")
            if _NO_BREAK_SPACE in key:
                raise self._error(key_node, _RETYPE)
            seen.add(key)
        with self._at(node, "<<"):
            pairs = merged_pairs(node)
        return list({_spelling(k): (_spelling(k), k, value) for k, value in pairs}.values())

    def _default(self, context: typer.Context, param: Any, key: str, node: yaml.Node) -> object:
        kind = typing.get_type_hints(context.command.callback)[param.name]
        if kind is bool:
            return as_bool(node) != (f"--{key}" in param.secondary_opts)
        if kind == list[str] | None:
            return as_text(node).split() if isinstance(node.value, str) else as_texts(node)
        if kind == Path | None:
            return str(self._beside(as_text(node)))
        if key == "model":
            local = self._beside(name := as_text(node))
            return str(local) if os.path.exists(local) or name.startswith((".", "~")) else name
        if key == "ray" and (is_on := BOOLEANS.get(as_text(node).lower())) is not None:
            return "auto" if is_on else None
        if param.metavar == "JSON":
            text = as_json(node)
        else:
            is_list = key == "layers" and isinstance(node, yaml.SequenceNode)
            text = ",".join(as_texts(node)) if is_list else as_text(node)
        parsed = context.command.make_context("", [f"--{key}={text}"]).params[param.name]
        if hasattr(RouterFlags, param.name):
            RouterFlags(**{param.name: parsed}).options()
        return text

    def _engine_value(self, key: str, node: yaml.Node) -> bool | list[str]:
        if node.tag.endswith(":bool"):
            return as_bool(node)
        is_list = isinstance(node, yaml.SequenceNode) and key not in RouterFlags.JSON_LISTS
        return [self._anchored(as_json(one)) for one in (node.value if is_list else [node])]

    def _beside(self, path: str) -> Path:
        return Path(os.path.abspath(self.path.parent / os.path.expanduser(path)))

    def _anchored(self, word: str) -> str:
        if (match := _RELATIVE.match(word)) is None:
            return word
        return f"{match[0]}{self._beside(word[match.end() :])}"

    def _unknown(self, node: yaml.Node, known: set[str], has_engines: bool) -> ConfigError:
        key = _shown(_spelling(node))
        advice = "The keys are the flags that --help lists."
        if near := difflib.get_close_matches(key.lower(), known, 1, 0.7):
            advice = f"Did you mean `{near[0]}`?"
        advice += f" An engine's flags go under `{FOR_ALL}`." if has_engines else ""
        return self._error(node, f"`{key}` is not a known key. {advice}")

    @contextmanager
    def _at(self, node: yaml.Node, key: str) -> Iterator[None]:
        try:
            yield
        except typer.BadParameter as error:
            raise self._error(node, f"`{_shown(key)}`: {error.message}") from None
        except (ConfigError, ValueError) as error:
            raise self._error(node, f"`{_shown(key)}`: {error}") from None
        except (yaml.YAMLError, TypeError, RecursionError):
            raise self._error(node, f"`{_shown(key)}`: its value cannot be read") from None

    def _error(self, node: yaml.Node, text: str) -> ConfigError:
        return ConfigError(f"{self.path}, line {node.start_mark.line + 1}: {text}")


def _split(line: str) -> list[str]:
    """As a shell does, for which a backslash continues a line. YAML may have joined the lines."""
    return shlex.split(re.sub(r"(?<=\s)\\\s", " ", line))


def _spelling(key: yaml.Node) -> str:
    """vLLM takes `_` for `-`, but not among the JSON keys that follow a dot."""
    text = key.value if isinstance(key.value, str) else ""
    name, dot, rest = text.lstrip("-").partition(".")
    return name.replace("_", "-") + dot + rest


def _shown(key: str) -> str:
    start = _KEY.match(key)
    return key if start is None or start[0] == key else f"{start[0]}..."


def _take_defaults(context: typer.Context, path: Path | None) -> Path | None:
    if path is not None:
        context.meta[__name__] = file = ConfigFile(path)
        context.default_map = file.read(context)
    return path


def engine_flags(context: typer.Context, section: str, engine: str) -> list[str]:
    """One section of the command's file, if it has both."""
    file: ConfigFile | None = context.meta.get(__name__)
    return file.engine_flags(section, engine) if file else []


Config = Annotated[
    Path | None,
    typer.Option(
        "--config",
        metavar="FILE",
        is_eager=True,
        callback=_take_defaults,
        help="A YAML file with any of these options, such as `port: 8000`. The command line wins.",
    ),
]
