"""The planner: from a spec and what is observed, to what should be done and what should be said.

It is pure and, but for a cool-down, remembers nothing: any operator plans the same from the same
world. The cluster executor and `stagewire run` both act on it.
"""
