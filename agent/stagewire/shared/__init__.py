"""The files in a pod's volume that the agent and its clients both open."""
