"""An agent for programs on a bare host, where no operator has made one.

Programs that ask for the same address share an agent, as a pod's do, so they cannot clash over its
port. The first starts it, and any restarts it if it dies. When the last has left, the agent drains,
reports what it could not deliver, and ends.
"""

from stagewire.standalone.launch import StandaloneConfig
from stagewire.standalone.membership import StandaloneAgent, running_agents

__all__ = ["StandaloneAgent", "StandaloneConfig", "running_agents"]
