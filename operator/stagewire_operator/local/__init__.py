"""The executor for one machine: a pod is an agent and a program, both as local processes."""
