"""Prefix reuse on public traces, and what its index costs a router.

traces    a trace as whole blocks, and the part of it that CPU engines can replay
real      that part on real engines, beside smg
restart   conversations on real engines, through a rolling restart
modelled  whole traces through the router's own scheduler, on modelled engines
lru       a model of an engine's prefix cache
index     the CPU time and memory of a full index
views     what a router knows of requests and engines, made without a server
"""
