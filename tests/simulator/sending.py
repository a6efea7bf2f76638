"""A `Sender` without threads or sockets, around the real offer table."""

from kvferry.protocol.messages import Refusal
from kvferry.protocol.offer_terms import Free, Interrupt, Refuse
from kvferry.protocol.offers import OfferTable
from kvferry.protocol.proof import Seal, seed
from kvferry.protocol.tickets import Endpoint
from kvferry.transfer import Offer
from tests.simulator.network import extend
from tests.simulator.world import LEASE_S, MAX_HOLD_S, TableDriver


class Session:
    def __init__(self, read, stream):
        self.seed, self.stream = seed(read), stream
        self.seal = Seal(0, 0)
        self.stopped = False


class SimSender(TableDriver):
    def __init__(self, process, port, memory, checker):
        super().__init__(process, OfferTable(LEASE_S, MAX_HOLD_S))
        self.endpoint = Endpoint("simulated", port, self.world.new_id())
        self._memory, self._checker = memory, checker

    def open(self, *, binding, handoff):
        offer = Offer(self, handoff)
        self.table.open(offer, handoff, binding, 1, self.process.now_s)
        self.settle()
        return offer

    def _fill(self, offer, blocks, last, tokens, after):
        (blocks,) = blocks
        offer.owners = dict(zip(blocks, self._checker.owners(blocks), strict=True))
        # In two goes, so that readers meet offers that are still filling.
        first = self.world.rng.randrange(len(blocks) + 1)
        self._add(offer, blocks[:first], False, None)
        self.process.after(
            0.01 * self.world.rng.random(), self._add, offer, blocks[first:], last, tokens
        )

    def _add(self, offer, blocks, last, tokens):
        self.table.fill(offer, [blocks], tokens, last, self.process.now_s)
        self.settle()

    def _withdraw(self, offer):
        self.table.withdraw(offer)
        self.settle()

    def on_notice(self, notice):
        self.table.on_notice(notice, self.process.now_s)
        self.settle()

    def on_read(self, read, stream):
        session = Session(read, stream)
        self.table.on_read(session, read, self.process.now_s)
        self.settle()
        self.process.after(LEASE_S * self.world.rng.random(), self._look_for_hang_up, session)

    def _look_for_hang_up(self, session):
        if not session.stream.open:
            self.table.on_hang_up(session)
            self.settle()

    def act(self, action):
        if isinstance(action, Free):
            action.offer.released.set_result(action.ending)
        elif isinstance(action, Interrupt):
            action.read.stopped = True
        elif isinstance(action, Refuse):
            action.read.stream.put(Refusal.of(action.error))
        else:
            action.read.stream.put(action.segment)
            self._next_piece(action, 0)

    def _next_piece(self, serve, index):
        self.process.after(self.world.latency_s(), self._send_piece, serve, index)

    def _send_piece(self, serve, index):
        """The thread notices a stop only after the piece that it has begun."""
        session, (blocks,) = serve.read, serve.blocks
        if index < len(blocks):
            block = blocks[index]
            self._checker.accessed(block, serve.offer.owners[block], "a read")
            session.seal = extend(session.seal, session.seed, self._memory[block])
            session.stream.put(self._memory[block])
        sealed = not session.stopped and session.stream.open
        if sealed and index + 1 < len(blocks):
            self._next_piece(serve, index + 1)
            return
        if sealed:
            session.stream.put(session.seal)
        else:
            session.stream.close()
        # The reader's release can overtake this.
        self.process.after(self.world.latency_s(), self._on_sent, session, sealed)

    def _on_sent(self, session, sealed):
        self.table.on_sent(session, sealed, self.process.now_s)
        self.settle()
