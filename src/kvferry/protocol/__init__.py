"""The protocol, with no sockets, threads or clocks: events go in and actions come out.

A sender holds blocks as an *offer* under (handoff, binding) and hands out a signed *ticket*. A
receiver dials the ticket's address, and both prove the secret (`handshake`). It asks by its own
binding; the sender answers with *segments* of bytes, each closed by a *seal*: its checksum, and
its word that it held the blocks until the last byte was read (`proof`). The receiver then
releases its claim.

`offers` and `readers` hold the state of the two ends. Inside an engine, `ledger` carries orders
from the scheduler to the ranks and their reports back, over steps that may be lost.
"""
