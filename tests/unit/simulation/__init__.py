"""Ledgers joined by queues, on virtual time, with programs that act one step at a time.

Nothing happens until a test runs it, so a test can put a crash between any two events.
Tests use `World` and the clients that it returns. Only these modules know the ledger's protocol.

    world        what a test can do and see
    havoc        seeded schedules of events and faults, made of `World`'s methods alone
    pods         a pod's pool, locks and agent
    transitions  checks each change of a record's state against `pool.states`
    network      the links between agents
    clients      a program's thread, and its connection to the agent
    programs     clients that put, get and hold payloads
    streams      clients that write and read streams
"""

from stagewire.ledger.leases import LEASE_SECONDS
from stagewire.ledger.receiving.matching import LAPSE_SECONDS
from stagewire.ledger.sending.remotes import READ_SECONDS
from tests.unit.simulation.world import World

__all__ = ["LAPSE_SECONDS", "LEASE_SECONDS", "READ_SECONDS", "World"]
