"""`Sender`: holds blocks for a reader, and says when they may change again."""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from kvferry.errors import ConfigError, UsageError
from kvferry.layout import Blocks, Cache, Cuts, Place
from kvferry.protocol.heartbeats import is_host
from kvferry.protocol.ids import is_id, new_id
from kvferry.protocol.messages import Cancel
from kvferry.protocol.offers import Ending, Free, InterruptServe, OfferAction, OfferTable
from kvferry.protocol.tickets import Endpoint, Ticket
from kvferry.transfer import arguments, lifetime
from kvferry.transfer.channel import Channel
from kvferry.transfer.driver import Deferred, TableDriver, TransferFuture
from kvferry.transfer.listener import Listener
from kvferry.transfer.memory import Fences, HostMemory
from kvferry.transfer.secret import VARIABLE, Secret, load_secret
from kvferry.transfer.server_connection import BlockStore, SenderContext, ServerConnection
from kvferry.transfer.spill import Spiller, copy_out
from kvferry.transport import Transports


class Offer:
    """Blocks that must stay unchanged until `released` is done. Its result says why."""

    def __init__(self, sender: "Sender", handoff: str) -> None:
        self.handoff = handoff
        self.released: Future[Ending] = TransferFuture()
        self._sender = sender
        self._store = sender._store
        self._fences: Fences = ()
        self._layer_fences: Fences = ()
        self._successor: Callable[[], Offer | None] = lambda: None  # after a spill
        self._pool_bytes = 0
        self._may_give_up = False

    @property
    def ticket(self) -> str:
        return self._sender._sign(self.handoff, early=False)

    def fill(
        self,
        blocks: Blocks,
        *,
        last: bool = True,
        tokens: int | None = None,
        after: Any = None,
        skip: int | Sequence[int] = 0,
    ) -> None:
        """Add blocks to an offer from `Sender.open`. A reader that waits gets them at once.

        On a device they are read after `after`, from `Sender.fence`; by default, after a new fence.
        `skip` leaves out as many blocks before these, such as those that a window has passed.
        """
        self._sender._fill(self, blocks, last, tokens, after, skip)

    def fill_by_layer(self, blocks: Blocks) -> None:
        """Add blocks that are yet to be written. The next fill of any kind says that they are."""
        self._sender._fill(self, blocks, False, None, None, 0, by_layer=True)

    def add_layer(self, name: str, *, after: Any = None) -> None:
        """This layer of the blocks from `fill_by_layer` is written, and may go ahead."""
        self._sender._add_layer(self, name, after)

    def evict(self, *, may_give_up: bool = False) -> None:
        """Free the blocks of a complete offer that nobody reads, by spilling it now.

        If the pool has no room, the offer stays as it is, or with `may_give_up` ends as `evicted`.
        """
        self._sender._evict(self, may_give_up)

    def withdraw(self) -> None:
        """End the offer, and any read of it. The blocks are still held until `released`."""
        self._sender._withdraw(self)


class Sender(lifetime.Closable):
    """Serves the blocks of `layers` (name -> array or tensor whose first axis is the block)."""

    def __init__(
        self,
        layers: Mapping[str, Any],
        *,
        secret: str | bytes | None = None,
        host: str = "127.0.0.1",
        port: int = 0,
        advertised_host: str | None = None,
        advertised_port: int | None = None,
        lease_s: float = arguments.LEASE_S,
        max_hold_s: float = arguments.MAX_HOLD_S,
        groups: Sequence[Sequence[str]] | None = None,
        traits: Mapping[str, object] | None = None,
        device: str | None = None,
        cuts: Mapping[str, Cuts] | None = None,
        place: Place | None = None,
        spill_bytes: int = 0,
        spill_after_s: float = arguments.SPILL_AFTER_S,
        transport: str = "auto",
        trusted_network: bool = False,
        evict_bytes: int = 0,
    ) -> None:
        self._cache = Cache(layers, groups, traits, cuts, place)
        self._memory = arguments.make_memory(self._cache, device)
        self._store = BlockStore(self._cache, self._memory)
        self._numbers = {view.layer.name: at for at, view in enumerate(self._cache.views)}
        arguments.check_seconds("spill_after_s", spill_after_s, ConfigError)
        for name, size in {"spill_bytes": spill_bytes, "evict_bytes": evict_bytes}.items():
            if type(size) is not int or size < 0:
                raise ConfigError(f"{name} must be a whole number, not {size!r:.80}")
        self._steps = 0
        self._lease_s = arguments.check_seconds("lease_s", lease_s, ConfigError)
        max_hold_s = arguments.check_seconds("max_hold_s", max_hold_s, ConfigError)
        max_hold_s = max(self._lease_s, max_hold_s)
        self._secret = load_secret(secret)
        _check_hosts(host, advertised_host, self._secret)
        _check_advertised_port(advertised_port, port)
        self._listener = Listener(host, port, self._serve, advertised_host is not None)
        address = advertised_host or self._listener.address, advertised_port or self._listener.port
        self.endpoint = Endpoint(*address, new_id())
        try:
            site = arguments.make_site(
                self._cache, self.endpoint.host, self._secret, trusted_network, is_sender=True
            )
            self._transports = Transports(transport, site)
        except BaseException:
            self._listener.close()
            raise
        self._drained = threading.Event()
        self._table: OfferTable[Offer, ServerConnection] = OfferTable(self._lease_s, max_hold_s)
        self._driver = TableDriver(self._table, self._act, "kvferry-leases")
        self._context = SenderContext(
            key=self._secret.key,
            epoch=self.endpoint.epoch,
            layout=self._cache.layout.encode(),
            stall_s=self._lease_s,
            table=self._table,
            driver=self._driver,
            transports=self._transports,
            store=self._store,
            steps=lambda: self._steps,
        )
        self._spills_all, self._spiller = spill_bytes > 0, None
        if spill_bytes or evict_bytes:
            self._spiller = Spiller(spill_bytes, evict_bytes, spill_after_s, self._spill)
        lifetime.opened(self)
        self._listener.start()

    @property
    def spilled_bytes(self) -> int:
        """What offers hold of the host pool, or are about to."""
        return 0 if self._spiller is None else self._spiller.used_bytes

    def offer(
        self,
        blocks: Blocks,
        *,
        binding: bytes,
        handoff: str | None = None,
        tokens: int | None = None,
    ) -> Offer:
        """Hold `blocks` for one reader with the same `binding`, a digest of what produced them."""
        checked = self._cache.check(blocks)
        tokens = None if tokens is None else arguments.check_count("tokens", tokens)
        return self._open(binding, handoff, checked, tokens)

    def open(
        self, *, binding: bytes, handoff: str | None = None, owner: str | None = None
    ) -> Offer:
        """Begin an offer whose blocks come later, by `Offer.fill`.

        It is cancelled when the `Owner` with the id `owner` has connected, and then goes away.
        """
        return self._open(binding, handoff, None, None, owner)

    def ticket(self, handoff: str, *, early: bool = False) -> str:
        """Sign a ticket. The reader of an early one waits for an offer that does not exist yet."""
        return self._sign(_check_handoff(handoff), early)

    def renew(self, handoff: str) -> None:
        """Start the leases of a handoff's offers again, because no reader has its ticket yet."""
        with self._driver as now_s:
            self._table.restart_leases(_check_handoff(handoff), now_s)

    def cancel(self, handoff: str) -> None:
        """End every offer of a handoff."""
        with self._driver as now_s:
            self._table.on_notice(Cancel(_check_handoff(handoff)), now_s)

    def note_progress(self) -> None:
        """Work on the offers goes on. Readers that wait with a `stall_s` are told so."""
        self._steps += 1

    def fence(self) -> Any:
        """Mark the work queued on the device so far, for `Offer.fill`. It does not wait."""
        return self._memory.fence()

    def close(self) -> None:
        """Withdraw every offer. Returns when nothing reads the cache any more."""
        if self._driver.inherited:
            return
        with self._driver:
            self._table.close()
            self._note_if_drained()
        self._drained.wait()
        if self._spiller is not None:
            self._spiller.close()
        self._listener.close()
        self._transports.close()
        self._driver.close()
        lifetime.closed(self)

    def _open(
        self,
        binding: bytes,
        handoff: str | None,
        blocks: list[list[int]] | None,
        tokens: int | None,
        owner: str | None = None,
    ) -> Offer:
        arguments.check_binding(binding)
        offer = Offer(self, new_id() if handoff is None else _check_handoff(handoff))
        if blocks is not None:
            offer._fences = (self.fence(),)
        with self._driver as now_s:
            self._table.open(offer, offer.handoff, binding, len(self._cache.groups), now_s, owner)
            if blocks is not None:
                self._table.fill(offer, blocks, tokens, True, now_s)
                self._plan_spill(offer)
        return offer

    def _fill(
        self,
        offer: Offer,
        blocks: Blocks,
        last: bool,
        tokens: int | None,
        after: Any,
        skip: int | Sequence[int],
        by_layer: bool = False,
    ) -> None:
        checked = self._cache.check(blocks, allow_empty=True)
        skips = arguments.check_skip(skip, len(checked))
        tokens = None if tokens is None else arguments.check_count("tokens", tokens)
        offer._fences = (*offer._fences, self.fence() if after is None else after)
        with self._driver as now_s:
            self._table.fill(offer, checked, tokens, last, now_s, skip=skips, by_layer=by_layer)
            if last:
                self._plan_spill(offer)

    def _add_layer(self, offer: Offer, name: str, after: Any) -> None:
        if name not in self._numbers:
            raise UsageError(f"there is no layer {name!r:.80}")
        offer._layer_fences = (self.fence() if after is None else after,)
        with self._driver:
            self._table.add_layer(offer, self._numbers[name])

    def _plan_spill(self, offer: Offer) -> None:
        if self._spiller and self._spills_all and (blocks := self._table.unread_blocks(offer)):
            self._spiller.add(offer, self._cache.size_bytes(blocks))

    def _evict(self, offer: Offer, may_give_up: bool) -> None:
        with self._driver:
            if (blocks := self._table.unread_blocks(offer)) is None:
                return
            offer._may_give_up = may_give_up
            if not (self._spiller and self._spiller.add_now(offer, self._cache.size_bytes(blocks))):
                self._give_up_if_allowed(offer)

    def _give_up_if_allowed(self, offer: Offer) -> None:
        if offer._may_give_up and self._table.evict(offer, successor := Offer(self, offer.handoff)):
            offer._successor = weakref.ref(successor)

    def _spill(self, offer: Offer) -> bool:
        with self._driver:
            blocks = self._table.unread_blocks(offer)
        if blocks is None:
            return False
        successor = Offer(self, offer.handoff)
        try:
            copy = copy_out(self._cache, self._memory, blocks, offer._fences)
        except Exception:
            with self._driver:
                self._give_up_if_allowed(offer)
            raise
        successor._store = BlockStore(copy, HostMemory())
        successor._pool_bytes = self._cache.size_bytes(blocks)
        with self._driver:
            if moved := self._table.move(offer, successor):
                offer._successor = weakref.ref(successor)
        return moved

    def _sign(self, handoff: str, early: bool) -> str:
        return self._secret.signer.sign(Ticket(handoff, (self.endpoint,), self._lease_s, early))

    def _withdraw(self, offer: Offer) -> None:
        with self._driver:
            self._table.withdraw(offer._successor() or offer)

    def _serve(self, channel: Channel, on_authenticated: Callable[[], None]) -> None:
        ServerConnection(channel, self._context).run(on_authenticated)

    def _act(self, action: OfferAction[ServerConnection, Offer]) -> Deferred | None:
        if isinstance(action, Free):
            if self._spiller is not None:
                self._spiller.remove(action.offer, action.offer._pool_bytes)
            if action.offer._pool_bytes:
                action.offer._store = self._store  # A thread may refer to the offer for a while.
            self._note_if_drained()
            return partial(action.offer.released.set_result, action.ending)
        if isinstance(action, InterruptServe):
            action.read.interrupt()
        else:
            action.read.mailbox.put(action)
        return None

    def _note_if_drained(self) -> None:
        if self._table.closed and not self._table.holds_blocks:
            self._drained.set()


def _check_hosts(host: str, advertised: str | None, secret: Secret) -> None:
    refused_anyway = advertised is None and host in ("0.0.0.0", "::")  # by the listener
    if not secret.permits(host) and not refused_anyway:
        raise ConfigError(f"listening on {host!r} needs a secret: set {VARIABLE}")
    if advertised is None:
        return
    if not isinstance(advertised, str) or not is_host(advertised):
        raise ConfigError(
            f"advertised_host must be a name or one address, without a port, not {advertised!r:.80}"
        )
    if not secret.permits(advertised):
        raise ConfigError(f"advertising {advertised!r} needs a secret: set {VARIABLE}")


def _check_advertised_port(advertised: int | None, port: int) -> None:
    if advertised is None:
        return
    if type(advertised) is not int or not 1 <= advertised <= 65535:
        raise ConfigError(
            f"advertised_port must be an integer from 1 to 65535, not {advertised!r:.80}"
        )
    if not port:
        raise ConfigError("advertised_port needs a fixed port, to which it can be forwarded")


def _check_handoff(handoff: object) -> str:
    if not is_id(handoff):
        raise UsageError(f"a handoff id is 32 lower-case hex digits, not {handoff!r:.80}")
    return handoff
