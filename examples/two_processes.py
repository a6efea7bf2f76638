"""Move three blocks from one process's cache to another's: `python examples/two_processes.py`."""

import hashlib
import multiprocessing

import numpy as np

import kvferry

SECRET = "both processes know this"
# Each side digests what it believes produced the blocks. They move only if the two agree.
BINDING = hashlib.sha256(b"my-model: The capital of France is").digest()


def new_cache():
    return {f"layer{i}": np.zeros((16, 8, 16, 128), np.float16) for i in range(4)}


def decode(ticket):
    layers = new_cache()
    with kvferry.Receiver(layers, secret=SECRET) as receiver:
        pulled = receiver.pull(ticket, [0, 1, 2], binding=BINDING, timeout_s=5).result()
    print(
        f"pulled {pulled.size_bytes} bytes over {pulled.transport}:", layers["layer0"][:3, 0, 0, 0]
    )


def prefill():
    layers = new_cache()
    for layer in layers.values():
        layer[7], layer[3], layer[9] = 7, 3, 9
    with kvferry.Sender(layers, secret=SECRET) as sender:
        offer = sender.offer([7, 3, 9], binding=BINDING)
        reader = multiprocessing.get_context("spawn").Process(target=decode, args=(offer.ticket,))
        reader.start()
        ending = offer.released.result()  # from here on, the blocks may change
        reader.join()
    print("the offer was", ending)


if __name__ == "__main__":
    prefill()
