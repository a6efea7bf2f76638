"""Engines on a Ray cluster: `kvferry up --ray`. Ray chooses their nodes, and moves them.

orders   what Ray is asked for, and what a node is told. It does not import Ray
cluster  the connection, and a placement group with an actor for each engine
host     that actor: it runs the engine on its node, below a keeper
site     the actor as a supervisor sees it, and the engine's address as the router does
"""
