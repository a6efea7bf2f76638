"""The transports of one Sender or Receiver, and the order in which a Receiver tries them."""

import logging
import threading
import time
from collections.abc import Hashable

from kvferry.errors import ConfigError
from kvferry.transport import registry
from kvferry.transport.base import Site, Transport

logger = logging.getLogger(__name__)

SHUN_S = 60.0


class Transports:
    """What is named is opened, or there is a ConfigError. The rest is opened if it can be."""

    def __init__(self, choice: str, site: Site) -> None:
        self.opened: dict[str, Transport] = {}
        self.absent: dict[str, str] = {}  # with the reason
        self._lock = threading.Lock()
        self._shunned: dict[tuple[Hashable, str], float] = {}  # until when
        named = registry.read_choice(choice)
        try:
            for name, variant in named.items():
                self._open_named(name, variant, site)
        except BaseException:
            self.close()
            raise
        # The receiver chooses, so a sender has ready whatever it may be asked for.
        if site.is_sender or not named:
            for name in [name for name in registry.known() if name not in named]:
                self._open_unnamed(name, site, site.trusted_network and not named)
        self._order = tuple(named) or _by_preference(self.opened, site)

    def order(self, sender: Hashable) -> tuple[str, ...]:
        """Those to try. One that failed with this sender is left out for a while."""
        if not self._shunned:
            return self._order
        now_s = time.monotonic()
        with self._lock:
            self._shunned = {key: end_s for key, end_s in self._shunned.items() if end_s > now_s}
            return tuple(name for name in self._order if (sender, name) not in self._shunned)

    def shun(self, sender: Hashable, name: str, why: object) -> None:
        """The last one is never shunned, since nothing would be left."""
        if name != self._order[-1] and self.opened[name].opens_ports:
            logger.warning("%s is not used with %s for %g s: %s", name, sender, SHUN_S, why)
            with self._lock:
                self._shunned[sender, name] = time.monotonic() + SHUN_S

    def close(self) -> None:
        for transport in self.opened.values():
            transport.close()

    def _open_named(self, name: str, variant: str, site: Site) -> None:
        try:
            self.opened[name] = registry.load(name)(site, variant)
        except OSError as error:
            raise ConfigError(f"transport {name} cannot be used: {error}") from error

    def _open_unnamed(self, name: str, site: Site, may_listen: bool) -> None:
        try:
            kind = registry.load(name)
            if kind.opens_ports and not may_listen:
                self.absent[name] = "it opens ports, so name it, or use auto with trusted_network"
            elif not site.is_sender and kind.preference(site) is None:
                self.absent[name] = "it would be no faster here"
            else:
                self.opened[name] = kind(site, "")
        except Exception as error:  # `auto` does without it, whatever is wrong.
            self.absent[name] = str(error)
            logger.info("transport %s cannot be used: %s", name, error)


def _by_preference(opened: dict[str, Transport], site: Site) -> tuple[str, ...]:
    return tuple(sorted(opened, key=lambda name: opened[name].preference(site) or 0))
