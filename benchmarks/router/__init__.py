"""The router's speed, memory and scale, on stub engines over loopback.

speed         CPU time for a request and added time to first token, beside vllm-router and smg
long_streams  what a token costs early and late in a long answer
memory        resident memory over many requests, and with clients that stop reading
large_bodies  how long streams pause, and the peak memory, while huge requests pass
scale         the cost of a request among 10, 100 and 1,000 engines
discovered    those engines, which the router discovers by their heartbeats
workers       throughput and CPU time with several workers; it is run by itself
routers       the routers, each in a process of its own
stubs         engines that cost next to nothing
answers       what a stub streams, so that a client can check every byte
client        the load generator's connections
"""
