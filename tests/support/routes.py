"""An engine's HTTP routes, against those that the router serves or withholds."""

import ast
import re
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path

from kvferry.router import Pool, Router
from kvferry.router.api.routes import WITHHELD

_METHODS = ("get", "post", "put", "patch", "delete", "websocket")
_MAY_HAVE_ROUTES = re.compile(r"@\w*(app|router)\.|add_api_route")

Route = tuple[str, str]  # A method and a path.


def unaccounted(routes: Iterable[Route]) -> list[Route]:
    ours = Router(Pool(), print).app.router.routes()
    served = {(one.method, _unnamed(one.resource.canonical)) for one in ours}
    return sorted(
        (method, path)
        for method, path in set(routes)
        if (method, _unnamed(path)) not in served and path not in WITHHELD
    )


def routes_in_source(package: str, folder: str) -> set[Route]:
    """Also those that a running server has only with some flag or kind of model."""
    root = Path(find_spec(package).origin).parent / folder
    texts = filter(_MAY_HAVE_ROUTES.search, map(Path.read_text, root.rglob("*.py")))
    return {route for text in texts for call in _declarations(text) for route in _routes(call)}


def _declarations(text: str) -> Iterator[ast.Call]:
    for node in ast.walk(ast.parse(text)):
        for one in getattr(node, "decorator_list", ()):
            if _name(one) in (*_METHODS, "api_route"):
                yield one
        if _name(node) == "add_api_route":
            yield node


def _name(node: ast.AST) -> str | None:
    return getattr(node.func, "attr", None) if isinstance(node, ast.Call) else None


def _routes(call: ast.Call) -> list[Route]:
    given = [text for one in call.keywords if one.arg == "methods" for text in _texts(one)]
    methods = [_name(call).upper()] if _name(call) in _METHODS else given or ["GET"]
    paths = [text for text in _texts(call.args[0]) if text.startswith("/")]
    return [(method, path) for method in methods for path in paths]


def _texts(node: ast.AST) -> list[str]:
    return [one.value for one in ast.walk(node) if isinstance(getattr(one, "value", None), str)]


def _unnamed(path: str) -> str:
    return re.sub(r"\{.*?\}", "{}", path)
