"""One of each thing that is parsed."""

from kvferry.protocol import messages as m
from kvferry.protocol.tickets import Endpoint, Ticket

ID = "0123456789abcdef" * 2
TICKET = Ticket(ID, (Endpoint("::1", 9, ID), Endpoint("host", 65535, ID)), 30.0, early=True)
MESSAGES = [
    m.Challenge(1, 1, bytes(16)),
    m.Hello(1, 1, bytes(16), bytes(32)),
    m.Welcome(bytes(32), ID, bytes(3000)),
    m.UseTransport("shm", {"ring": ID, "more": [1, b"2"]}),
    m.Read(ID, b"binding", (0, 2), (5, 9), 70, 1000, False),
    m.Read(ID, b"binding", (0,), (5,), 70, 1000, True, True, bytes(40), (0, 16)),
    m.OfferOpened(),
    m.Segment((5, 9), True),
    m.Segment((5, 9), False, (3, 1), (0,)),
    m.Segment((5, 9), True, inline=True),
    m.SourceAddresses(bytes(48), bytes(24)),
    m.ReadProgress(True),
    m.PackRequest(1 << 26),
    m.BufferPacked(1 << 26, 4096),
    m.BufferUnpacked(),
    m.KeepAlive(),
    m.GroupLocked(),
    m.Sealed(4096, 2**32 - 1),
    m.StoreEntries({"0/rank_0": b"address"}, False),
    m.Refusal("length", "why"),
    m.Renew(ID, b"binding"),
    m.Release(ID, b"binding", ID, True),
    m.Release(ID, b"binding", ID, True, 1, 2),
    m.Cancel(ID),
    m.NoMoreOffers(ID),
    m.Own(ID),
    m.StatusRequest(),
    m.StatusRequest((ID,), 7),
    m.FindPrefix(bytes(80), 32, 1000),
    m.PrefixFound("ticket", 64),
    m.EngineStatus((), 30.0, 120.0, sharing=m.PrefixSharing(True, 1, m.KeyChanges(3, bytes(16)))),
    m.EngineStatus(TICKET.senders, 30.0, 120.0, 0.5, True, 2, True, m.Membership("host:1", 1, 2)),
]
