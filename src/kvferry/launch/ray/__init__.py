"""Engines on a Ray cluster: `kvferry up --ray`. Ray chooses their nodes, and moves them.

resources  each engine's resource bundle, and the settings sent to its node. No Ray import
cluster    the connection, and a placement group with an actor for each engine
actor      that actor, which runs the engine on its node
process    the launcher that drives an actor, and tells the router the engine's address
detached   `up` itself in an actor on the head, so that it outlives whoever started it
__main__   the process that this actor runs
"""
