"""A `Sender` without threads or sockets, around the real offer table."""

from kvferry.protocol.messages import Cancel, KeepAlive, OfferOpened, Refusal
from kvferry.protocol.offers import AnswerPeek, Free, InterruptServe, OfferTable, Refuse
from kvferry.protocol.proof import Seal, seed
from kvferry.protocol.tickets import Endpoint
from kvferry.transfer import Offer
from tests.system.simulator.network import extend
from tests.system.simulator.world import TableDriver, pieces_of


class SimServerConnection:
    def __init__(self, read, stream):
        self.seed, self.stream = seed(read), stream
        self.seal = Seal(0, 0)
        self.stopped = self.is_sending = self.is_answered = False


class SimSender(TableDriver):
    """One rank's sender, which serves offers from simulated memory."""

    def __init__(self, process, port, memory, checker, pool_blocks):
        super().__init__(process, OfferTable(process.world.lease_s, process.world.max_hold_s))
        self._pool_blocks, self._steps = pool_blocks, 0
        self.endpoint = Endpoint("simulated", port, self.world.new_id())
        self._memory, self._checker, self._store = memory, checker, None

    def open(self, *, binding, handoff, owner):
        offer = Offer(self, handoff)
        offer.named, offer.uses, offer.memory = [], None, self._memory
        offer.is_moving = False
        self.table.open(offer, handoff, binding, 1, self.process.now_s, owner)
        self.settle()
        return offer

    def fence(self):
        return None

    def note_progress(self):
        self._steps += 1

    def renew(self, handoff):
        self.table.restart_leases(handoff, self.process.now_s)
        self.settle()

    def cancel(self, handoff):
        self.on_notice(Cancel(handoff))

    def _evict(self, offer, may_give_up):
        if offer.is_moving or not (blocks := self.table.unread_blocks(offer)):
            return
        if len(blocks[0]) <= self._pool_blocks:
            self._begin_spill(offer)
        elif may_give_up:
            self._give_up(offer)

    def _fill(self, offer, blocks, last, tokens, after, skip, by_layer=False):
        (blocks,) = blocks or [[]]
        offer.named += blocks
        if not last:
            self.table.fill(offer, [blocks], None, False, self.process.now_s, by_layer=by_layer)
            self.settle()
            return
        # Until now the blocks were not held, and a read of them could not end in success.
        offer.uses = dict(zip(offer.named, self._checker.uses(offer.named), strict=True))
        # In two goes, so that readers meet offers that are still filling.
        first = self.world.rng.randrange(len(blocks) + 1)
        self.table.fill(offer, [blocks[:first]], None, False, self.process.now_s)
        self.settle()
        self.process.after(
            0.01 * self.world.rng.random(), self._complete, offer, blocks[first:], tokens
        )

    def _complete(self, offer, blocks, tokens):
        self.table.fill(offer, [blocks], tokens, True, self.process.now_s)
        self.settle()
        if self.world.rng.random() < self.world.spill_chance:
            self.process.after(0.03 * self.world.rng.random(), self._begin_spill, offer)
        elif self.world.fault("evict"):
            self.process.after(0.03 * self.world.rng.random(), self._give_up, offer)

    def _give_up(self, offer):
        self.table.evict(offer, Offer(self, offer.handoff))
        self.settle()

    def _add_layer(self, offer, layer, after):
        self.table.add_layer(offer, layer)
        self.settle()

    def _begin_spill(self, offer):
        if not offer.is_moving and (blocks := self.table.unread_blocks(offer)):
            offer.is_moving = True
            self._pool_blocks -= len(blocks[0])
            self.process.after(self.world.latency_s(), self._spill, offer, *blocks)

    def _spill(self, offer, blocks):
        """The copy does not hold the offer, so by now these may be another request's blocks."""
        successor = Offer(self, offer.handoff)
        successor.uses, successor.memory = None, [list(self._memory[block]) for block in blocks]

        def on_ended(released):
            self.world.seen[f"spill {released.result()}"] += 1
            self._pool_blocks += len(blocks)

        successor.released.add_done_callback(on_ended)
        if not self.table.move(offer, successor):
            offer.is_moving = False
            self._pool_blocks += len(blocks)
        self.settle()

    def _withdraw(self, offer):
        self.table.withdraw(offer)
        self.settle()

    def on_notice(self, notice):
        self.table.on_notice(notice, self.process.now_s)
        self.settle()

    def on_read(self, read, stream):
        connection = SimServerConnection(read, stream)
        self.table.on_read(connection, read, self.process.now_s)
        self.settle()
        self.process.after(0.6 * self.world.rng.random(), self._look_for_hang_up, connection)
        if period_s := read.keep_alive_ms / 1000:
            self.process.after(period_s, self._keep_alive, connection, period_s, self._steps)

    def _keep_alive(self, connection, period_s, told_steps):
        self._look_for_hang_up(connection)
        if connection.stream.open and not connection.is_answered:
            if self._steps != told_steps and not connection.is_sending:
                self.world.seen["keep-alive"] += 1
                connection.stream.put(KeepAlive())
            self.process.after(period_s, self._keep_alive, connection, period_s, self._steps)

    def _look_for_hang_up(self, connection):
        if not connection.stream.open:
            self.table.on_hang_up(connection)
            self.settle()

    def act(self, action):
        if isinstance(action, Free):
            action.offer.released.set_result(action.ending)
        elif isinstance(action, InterruptServe):
            action.read.stopped = True
        elif isinstance(action, AnswerPeek):
            action.read.is_answered = True
            action.read.stream.put(OfferOpened())
        elif isinstance(action, Refuse):
            action.read.is_answered = True
            action.read.stream.put(Refusal.of(action.error))
        else:
            self.world.seen["layers ahead"] += bool(action.segment.only)
            action.read.is_sending, action.read.is_answered = True, action.segment.last
            action.read.stream.put(action.segment)
            self._next_piece(action, 0)

    def _next_piece(self, serve, index):
        world = self.world
        stall_s = 1.5 * world.max_hold_s * world.rng.random() if world.fault("stall") else 0
        self.process.after(self.world.latency_s() + stall_s, self._send_piece, serve, index)

    def _send_piece(self, serve, index):
        """The thread notices a stop only after the piece that it has begun."""
        connection, offer, pieces = serve.read, serve.offer, pieces_of(serve.segment, *serve.blocks)
        if index < len(pieces):
            layer, block = pieces[index]
            if offer.uses is not None:
                self._checker.accessed(block, offer.uses[block], "a read")
            connection.seal = extend(connection.seal, connection.seed, offer.memory[block][layer])
            connection.stream.put(offer.memory[block][layer])
        sealed = not connection.stopped and connection.stream.open
        if sealed and index + 1 < len(pieces):
            self._next_piece(serve, index + 1)
            return
        if sealed:
            connection.stream.put(connection.seal)
        else:
            connection.stream.close()
        # The reader's release can overtake this.
        self.process.after(self.world.latency_s(), self._on_sent, connection, sealed)

    def _on_sent(self, connection, sealed):
        connection.is_sending = False
        self.table.on_sent(connection, sealed, self.process.now_s)
        self.settle()
