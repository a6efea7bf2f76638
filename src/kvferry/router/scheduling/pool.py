"""The engines that a router knows, grouped by model, role and kind."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property

from kvferry.router.health.engine import ROLES, Engine, Role
from kvferry.utils.urls import base_url

logger = logging.getLogger(__name__)


class Group(tuple[Engine, ...]):
    """Engines that a request may choose from, with a quick membership test."""

    @cached_property
    def _members(self) -> frozenset[Engine]:
        return frozenset(self)

    @cached_property
    def keep_journals(self) -> bool:
        return all(engine.info.keeps_journals for engine in self)

    def __contains__(self, engine: object) -> bool:
        return engine in self._members


class Pool:
    """All engines. Groups are cached until an engine changes, so no request walks the fleet."""

    def __init__(self, engines: Iterable[Engine] = ()) -> None:
        self.engines = list({engine.key: engine for engine in engines}.values())
        self.on_added: Callable[[Engine], None] = lambda _: None
        self.watchers: list[Callable[[Engine, bool], None]] = []  # Told who joins and who leaves.
        self.closed = False
        self.awaits_generating_engines = False  # Discovery may yet find some.
        self._members = {"": {engine.key for engine in self.engines}}  # By source of discovery.
        self._groups: dict[tuple[str | None, tuple[Role, ...], str | None], Group] = {}
        self._index: _Index | None = None
        for engine in self.engines:
            engine.on_change = self._forget_groups

    def sync(self, source: str, members: Mapping[str, Role]) -> None:
        """Set all the engines that one source of discovery knows of now."""
        self._members[source] = {(base_url(url), role) for url, role in members.items()}
        wanted = set().union(*self._members.values())
        for engine in self.engines:
            engine.listed = engine.key in wanted
        for key in sorted(wanted - {engine.key for engine in self.engines}):
            self.add(engine := Engine(*key))
            logger.info("%s has joined", engine)
            self.on_added(engine)

    def add(self, engine: Engine) -> None:
        self.engines.append(engine)
        engine.on_change = self._forget_groups
        self._on_membership(engine, True)

    def remove(self, engine: Engine) -> None:
        logger.info("%s has left", engine)
        self.discard(engine)

    def discard(self, engine: Engine) -> None:
        self.engines.remove(engine)
        self._on_membership(engine, False)

    def close(self) -> None:
        """Abort every open request, and offer no engine for a retry."""
        self.closed = True
        self._forget_groups()
        for engine in self.engines:
            engine.load.abort()

    def ready(
        self, model: str | None = None, roles: tuple[Role, ...] = ROLES, kind: str | None = None
    ) -> Group:
        """The engines that may be given a request; with a model, those that have it.

        An engine that loads adapters on demand counts as having all those of its base model.

        A model that no engine is known to have may go to any, which then says so itself.
        No engine gets a name that is withheld from it.
        """
        having = self._indexed().by_model.get(model)
        key = None if having is None else model, roles, kind  # A client's names must not fill it.
        if (group := self._groups.get(key)) is None:
            engines = () if self.closed else self.engines if having is None else having
            listed = [e for e in engines if e.listed and (kind is None or e.kind == kind)]
            served = {engine.role for engine in listed if engine.health.takes_requests}
            group = self._groups[key] = Group(
                engine
                for engine in listed
                if engine.role in roles
                if engine.health.takes_requests or _is_needed(engine, served)
            )
        return group

    def lacking_too(self, model: str, engine: Engine) -> set[Engine]:
        """The engines that cannot serve a model, if one that does not list it has failed to."""
        tried = _base_model(engine) if engine.info.resolves_adapters else None
        return {
            one
            for one in self.engines
            if model not in one.models
            if not one.info.resolves_adapters or _base_model(one) == tried
        }

    @property
    def models(self) -> Collection[str | None]:
        return self._indexed().by_model

    @property
    def base_models(self) -> Collection[str]:
        return self._indexed().base_models

    @property
    def withheld(self) -> Collection[str]:
        """The adapters of which some engine has the wrong weights, or none."""
        return self._indexed().withheld

    @property
    def only_captures(self) -> bool:
        return self._indexed().roles == {"capture"} and not self.awaits_generating_engines

    def default_model(self, kind: str | None = None) -> str | None:
        """For a request that names none, so that its prefill and decode engines still agree."""
        ready = self.ready(None, ("decode",), kind) or self.ready(kind=kind)
        return next((engine.models[0] for engine in ready if engine.models), None)

    def _indexed(self) -> "_Index":
        if self._index is None:
            self._index = _Index(self.engines)
        return self._index

    def _on_membership(self, engine: Engine, has_joined: bool) -> None:
        self._forget_groups()
        for watcher in self.watchers:
            watcher(engine, has_joined)

    def _forget_groups(self) -> None:
        self._index = None
        self._groups.clear()


def _base_model(engine: Engine) -> str | None:
    return next(iter(engine.models), None)  # Its adapters come after it.


def _is_needed(engine: Engine, served: set[Role]) -> bool:
    """A slow engine is used if no ready one could take its place."""
    stand_ins = {engine.role} if engine.has_fixed_role else {"prefill", "decode"}
    return engine.health.is_last_resort and served.isdisjoint(stand_ins)


class _Index:
    def __init__(self, engines: list[Engine]) -> None:
        self.roles = {engine.role for engine in engines}
        self.withheld = {name for engine in engines for name in engine.info.withheld}
        self.by_model: dict[str | None, list[Engine]] = {name: [] for name in self.withheld}
        by_base: dict[str | None, set[str]] = {}
        for engine in engines:
            by_base.setdefault(_base_model(engine), set()).update(
                engine.models, engine.info.withheld
            )
        self.base_models = {name for name in by_base if name is not None}
        for engine in engines:
            resolves = engine.info.resolves_adapters
            models = by_base[_base_model(engine)] if resolves else set(engine.models)
            for model in models - engine.info.withheld:
                self.by_model.setdefault(model, []).append(engine)
