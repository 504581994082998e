"""The planner: from a spec and the observed state, to the next actions and the status.

It does no I/O, and keeps no state but the autoscaler's cool-down, so every operator replica makes
the same plan from the same `World`. Both the cluster executor and `stagewire run` act on it.
Start at `planner.plan`.
"""
