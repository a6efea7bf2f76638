"""An engine's status ports and senders: whether they can be reached from here, with our secret."""

import asyncio
from urllib.parse import urlsplit

from kvferry.doctor.engines import Visit
from kvferry.errors import Failure, TransferError
from kvferry.protocol.messages import Card
from kvferry.protocol.tickets import Endpoint
from kvferry.router.status_link import StatusLink
from kvferry.transfer.channel import HANDSHAKE_S
from kvferry.transfer.link import Link
from kvferry.transfer.secret import VARIABLE, Secret, is_loopback

_OPEN_STATUS = (
    "Let routers reach it, or they will not notice a frozen engine. Its settings `host` and "
    "`status_port` say where it listens. If nothing is in the way, restart the engine."
)
_OPEN_SENDER = (
    "Let decode engines and routers reach it. Its settings `host` and `port` say where it "
    "listens, and behind NAT `advertised_host` and `advertised_port` where it is found."
)


async def check_ports(visit: Visit, secret: Secret) -> None:
    if visit.reading is None:
        return
    if not visit.reading.status_ports:
        visit.say("warn", "it names no status port", "Its log says why it could open none.")
    for address in sorted(visit.reading.status_ports, key=str):
        if _may_dial(visit, "status port", address, secret) and (
            card := await _ask(visit, address, secret)
        ):
            visit.engine.layouts = card.layouts or visit.engine.layouts
            _judge(visit, address, card)
            if visit.engine.role != "decode":
                await _check_senders(visit, card, secret)


def _may_dial(visit: Visit, what: str, address: Endpoint, secret: Secret) -> bool:
    if not secret.permits(address.host):
        text = f"its {what} {address} was not checked, since there is no secret here"
        visit.say("warn", text, f"Set {VARIABLE} to the engines' secret.")
        return False
    if is_loopback(address.host) and not is_loopback(urlsplit(visit.engine.url).hostname or ""):
        # Here, that address may be another program's.
        text = f"its {what} {address} is on loopback, where no other host can reach it"
        remedy = f"For several hosts, give the engine {VARIABLE}, and its own address as `host`."
        visit.say("warn", text, remedy)
        return False
    return True


async def _ask(visit: Visit, address: Endpoint, secret: Secret) -> Card | None:
    link = StatusLink(address, secret.key)
    try:
        async with asyncio.timeout(HANDSHAKE_S):
            card = await link.ask()
    except TransferError as error:
        if error.code == Failure.UNAUTHORIZED:  # `pairs` says whose fault that is.
            visit.takes_our_secret = False
            visit.say("ok", f"its status port {address} can be reached")
        elif error.code == Failure.VERSION:
            text = f"its status port {address} cannot be understood: {error.detail}"
            visit.say("fail", text, "Install the same kvferry there and here.")
        else:
            visit.say("warn", f"its status port {address}: {error}", _OPEN_STATUS)
    except OSError as error:
        reason = str(error) or f"no answer in {HANDSHAKE_S:g} s"
        visit.say("warn", f"its status port {address} cannot be reached: {reason}", _OPEN_STATUS)
    else:
        visit.takes_our_secret = True
        return card
    finally:
        link.close()
    return None


def _judge(visit: Visit, address: Endpoint, card: Card) -> None:
    troubles = {
        "one of its processes is stopped": card.stopped,
        f"no step has ended in {card.step_s:.0f} s": card.step_s > card.step_timeout_s,
        "its quarantine is full": card.quarantine_full,
        "it was told to stop": card.stopping,
    }
    if found := [text for text, holds in troubles.items() if holds]:
        visit.say("fail", ", and ".join(found), "Restart the engine. Its log may say more.")
    else:
        visit.say("ok", f"its status port {address} answers, and has our secret")


async def _check_senders(visit: Visit, card: Card, secret: Secret) -> None:
    if not card.senders:
        remedy = "Start it with the kv_role kv_both or kv_producer, or list it as decode."
        visit.say("fail", "it has no sender, so it can offer nothing", remedy)
    senders = [one for one in card.senders if _may_dial(visit, "sender", one, secret)]
    errors = await asyncio.gather(*(asyncio.to_thread(_greet, one, secret) for one in senders))
    for sender, error in zip(senders, errors, strict=True):
        if error is None:
            visit.say("ok", f"its sender {sender} answers, and has our secret")
        elif error.code == Failure.UNAUTHORIZED:
            remedy = f"Give all of its workers the same {VARIABLE}."
            visit.say("fail", f"its sender {sender} has another secret than its core", remedy)
        else:
            # A firewall may rightly admit only decode engines. The test handoff decides.
            visit.say("warn", f"its sender {sender}, from here: {error}", _OPEN_SENDER)


def _greet(sender: Endpoint, secret: Secret) -> TransferError | None:
    link = Link(sender, secret)
    try:
        link.open()
    except TransferError as error:
        return error
    finally:
        link.close()
    return None
