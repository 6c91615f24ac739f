"""What the processes tell each other, a module for each pair.

launch: supervisor and engine. steering: engine and scheduler. orders: scheduler and workers.
nodes: the supervisors of one model's nodes.
"""
