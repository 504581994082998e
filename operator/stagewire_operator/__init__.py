"""The operator, and the `stagewire` command that runs the same planner without a cluster."""
