"""`Receiver`: pulls offers into its own blocks."""

import operator
import threading
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import msgspec

from kvferry.errors import ConfigError, Failure, TransferError, UsageError
from kvferry.layout import Blocks, Cache
from kvferry.protocol.ids import new_id
from kvferry.protocol.readers import Action, Dispatch, Finish, ReaderTable, Tell, Want
from kvferry.protocol.tickets import Endpoint
from kvferry.transfer import arguments, lifetime
from kvferry.transfer.canceller import Courier
from kvferry.transfer.driver import Driver, Later
from kvferry.transfer.lanes import Lanes
from kvferry.transfer.link import Link
from kvferry.transfer.memory import Fences, memory_of
from kvferry.transfer.quiet import Quiet
from kvferry.transfer.reading import Reading
from kvferry.transfer.secret import load_secret
from kvferry.transport import candidates

LINKS_PER_SENDER = 4

_check_skip = partial(arguments.check_count, "skip")


class Pulled(msgspec.Struct, frozen=True):
    size_bytes: int
    seconds: float
    transport: str


class Pull(Quiet[Pulled]):
    """Done means quiet: in success or failure, nothing writes the blocks any more."""

    def __init__(self, receiver: "Receiver") -> None:
        super().__init__()
        self._receiver = receiver
        self._id = new_id()
        self._blocks: list[list[int]] = []
        self._fences: Fences = ()
        self._began_s = 0.0
        self._reading: Reading | None = None

    def into(
        self,
        blocks: Blocks,
        *,
        skip: int | Sequence[int] = 0,
        tokens: int | None = None,
        timeout_s: float = arguments.PULL_TIMEOUT_S,
    ) -> None:
        """Begin a pull from `Receiver.reserve`. The arguments are those of `Receiver.pull`."""
        receiver = self._receiver
        checked, want = receiver._want(blocks, skip, tokens, timeout_s, keep_if_unfit=False)
        with receiver._driver as now_s:
            receiver._check_unused(checked)
            receiver._begin(self, checked, want, now_s)

    def cancel(self) -> bool:
        """Give up. The pull then fails as `cancelled`, once it is quiet; so this returns False."""
        self._receiver._fail(self, TransferError(Failure.CANCELLED, "the pull was cancelled"))
        return False


class Receiver:
    """Fills the blocks of `layers` (name -> array or tensor whose first axis is the block)."""

    def __init__(
        self,
        layers: Mapping[str, Any],
        *,
        secret: str | bytes | None = None,
        transport: str = "auto",
        max_hold_s: float = arguments.MAX_HOLD_S,
        rank: int = 0,
        groups: Sequence[Sequence[str]] | None = None,
        traits: Mapping[str, object] | None = None,
        device: str | None = None,
    ) -> None:
        self._cache = Cache(layers, groups, traits)
        self._memory = memory_of(self._cache, device)
        self._cache.check_writable()
        self._secret = load_secret(secret)
        self._rank = arguments.check_count("rank", rank)
        link_to = partial(
            Link, secret=self._secret, layout=self._cache.layout, transports=candidates(transport)
        )
        self._table = ReaderTable(arguments.check_seconds("max_hold_s", max_hold_s, ConfigError))
        self._closed = False
        self._pulls: dict[str, Pull] = {}
        self._in_use: list[set[int]] = [set() for _ in self._cache.groups]
        self._lanes: Lanes[Pull] = Lanes("kvferry-pull", LINKS_PER_SENDER, link_to, self._run)
        self._lane = threading.local()
        self._courier = Courier(self._secret)
        self._driver = Driver(self._table, self._act, "kvferry-deadlines")
        lifetime.opened(self)

    def pull(
        self,
        ticket: str,
        blocks: Blocks,
        *,
        binding: bytes,
        timeout_s: float = arguments.PULL_TIMEOUT_S,
        skip: int | Sequence[int] = 0,
        tokens: int | None = None,
    ) -> Pull:
        """Copy an offer, less its first `skip` blocks, into `blocks`. It must fit exactly.

        Wrong arguments raise UsageError here. Everything else is the pull's TransferError.
        """
        checked, want = self._want(blocks, skip, tokens, timeout_s, keep_if_unfit=True)
        return self._reserve(ticket, binding, (checked, want))

    def reserve(self, ticket: str, *, binding: bytes) -> Pull:
        """Keep an offer's lease alive until there are blocks for it: see `Pull.into`."""
        return self._reserve(ticket, binding, None)

    def close(self) -> None:
        """Cancel every pull. Returns when nothing writes the cache any more."""
        if self._driver.inherited:
            return
        with self._driver:
            self._closed = True
            pulls = list(self._pulls.values())
            self._table.close()
        for pull in pulls:
            pull.exception()
        self._lanes.close()
        self._driver.close()
        self._courier.close()
        lifetime.closed(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _want(
        self, blocks: Blocks, skip: Any, tokens: int | None, timeout_s: float, keep_if_unfit: bool
    ) -> tuple[list[list[int]], Want]:
        checked = self._cache.check(blocks)
        skips = skip if isinstance(skip, list | tuple) else [skip] * len(checked)
        if len(skips) != len(checked):
            raise UsageError(f"skip has {len(skips)} numbers for {len(checked)} cache groups")
        start = tuple(map(_check_skip, skips))
        stop = tuple(map(operator.add, start, map(len, checked)))
        tokens = None if tokens is None else arguments.check_count("tokens", tokens)
        timeout_s = arguments.check_seconds("timeout_s", timeout_s)
        return checked, Want(start, stop, tokens, timeout_s, keep_if_unfit)

    def _reserve(
        self, ticket: str, binding: bytes, target: tuple[list[list[int]], Want] | None
    ) -> Pull:
        arguments.check_binding(binding)
        pull = Pull(self)
        try:
            parsed = self._secret.signer.verify(ticket)
        except TransferError as error:
            pull.set_exception(error)
            return pull
        with self._driver as now_s:
            if self._closed:
                raise UsageError("this receiver is closed")
            if target is not None:
                self._check_unused(target[0])
            self._pulls[pull._id] = pull
            self._table.reserve(pull._id, parsed, self._rank, binding, now_s)
            if target is not None:
                self._begin(pull, *target, now_s)
        return pull

    def _check_unused(self, blocks: list[list[int]]) -> None:
        for in_use, ids in zip(self._in_use, blocks, strict=True):
            if not in_use.isdisjoint(ids):
                block = min(in_use.intersection(ids))
                raise UsageError(f"block id {block} is the target of a pull that is not done")

    def _begin(self, pull: Pull, blocks: list[list[int]], want: Want, now_s: float) -> None:
        if pull._id in self._pulls:
            fence = self._memory.fence()  # work that is queued already may still use the blocks
            self._table.pull(pull._id, want, now_s)
            pull._blocks, pull._fences, pull._began_s = blocks, (fence,), now_s
            for in_use, ids in zip(self._in_use, blocks, strict=True):
                in_use.update(ids)

    def _fail(self, pull: Pull, error: TransferError) -> None:
        with self._driver:
            self._table.fail(pull._id, error)

    def _dispatch(self, pull: Pull, sender: Endpoint) -> None:
        def ask_at_once(link: Link) -> None:
            if link.is_open:
                self._ask(link, pull)

        if not self._lanes.submit(sender, pull, ask_at_once):
            self._fail(pull, TransferError(Failure.BUSY, f"no room for a pull from {sender}"))

    def _ask(self, link: Link, pull: Pull) -> None:
        with self._driver as now_s:
            if (read := self._table.start(pull._id, now_s)) is None:
                return
            pull._reading = reading = Reading(link, read)
        reading.ask()

    def _run(self, link: Link, pull: Pull) -> None:
        if pull._reading is None and pull._id in self._pulls:
            try:
                link.open()
            except TransferError as error:
                self._fail(pull, error)
            else:
                self._ask(link, pull)
        if (reading := pull._reading) is None:
            return
        on_wait = partial(self._lanes.widen, link.sender)
        failure = reading.finish(self._memory, pull._blocks, pull._fences, on_wait)
        self._lane.link = link
        with self._driver:
            self._table.on_quiet(pull._id, failure)

    def _act(self, action: Action) -> Later | None:
        if isinstance(action, Tell):
            return partial(self._tell, action)
        if isinstance(action, Finish):
            return self._finish(self._pulls.pop(action.reader), action.error)
        pull = self._pulls[action.reader]
        if isinstance(action, Dispatch):
            pull._reading = None  # of an earlier try
            return partial(self._dispatch, pull, action.sender)
        assert pull._reading is not None
        pull._reading.interrupt()
        return None

    def _tell(self, tell: Tell) -> None:
        # A lane that has just read from this sender has a free connection to it at hand.
        link: Link | None = getattr(self._lane, "link", None)
        if link is None or link.sender != tell.sender or not link.tell(tell.notice):
            self._courier.submit(tell.sender, tell.notice)

    def _finish(self, pull: Pull, error: TransferError | None) -> Later:
        for in_use, ids in zip(self._in_use, pull._blocks, strict=False):
            in_use.difference_update(ids)
        if error is not None:
            return partial(pull.set_exception, error)
        assert pull._reading is not None
        size_bytes, seconds = self._cache.size_bytes(pull._blocks), time.monotonic() - pull._began_s
        return partial(pull.set_result, Pulled(size_bytes, seconds, pull._reading.link.transport))
