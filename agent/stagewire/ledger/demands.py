"""Matching a receiver's calls with its senders' payloads.

Every event ends in `advance`, which does whatever the demand's state now allows: find room for what
is claimed, hand over what has landed, and ask for what is still missing.
"""

from collections.abc import Mapping
from functools import partial

from stagewire.errors import PayloadLost, PoolFull, Timeout
from stagewire.ledger.arrivals import Arrival, Demand, Phase, Source
from stagewire.ledger.bounce import Bounce
from stagewire.ledger.handover import Handover
from stagewire.ledger.landing import Landing
from stagewire.ledger.ports import Call, Clock, Outcome
from stagewire.pool.region import Region
from stagewire.protocol import peer
from stagewire.protocol.local import Again, Failure

LAPSE_SECONDS = 3.0  # a demand that nobody renews for this long is given up
ASK_SECONDS = 0.25  # after this, a silent sender no longer keeps us from asking the others
# Shorter calls evict nothing, or a loop over two keys could keep evicting each for the other.
_EVICTING_TIMEOUT = 0.5


class Demands:
    def __init__(
        self, region: Region, sources: Mapping[str, Source], handover: Handover, clock: Clock
    ) -> None:
        self.draining = False
        self._edge = region.layout.edge
        self._sources = sources
        self._handover = handover
        self._clock = clock
        self._landing = Landing(region, clock, self._landed)
        self._bounce = Bounce(region, clock, self._bounced)
        self._by_key: dict[str | None, Demand] = {}

    def __len__(self) -> int:
        return len(self._by_key)

    @property
    def waiting(self) -> int:
        return sum(len(demand.calls) for demand in self._by_key.values())

    def wait(self, call: Call, key: str | None) -> None:
        demand = self._renew(key)
        demand.calls.append(call)
        call.withdraw = partial(self._withdraw, demand, call)
        self._advance(demand)

    def advance_offers(self) -> None:
        if demand := self._by_key.get(None):
            self._advance(demand)

    def advance_all(self) -> None:
        for demand in list(self._by_key.values()):
            self._advance(demand)

    def lapse(self, idle_seconds: float = LAPSE_SECONDS) -> None:
        cutoff = self._clock() - idle_seconds
        for demand in list(self._by_key.values()):
            if not demand.calls and demand.renewed <= cutoff:
                self._close(demand)

    # What happens to arrivals

    def claimed(self, arrival: Arrival, data: bytes) -> None:
        demand = self._by_key.get(arrival.wanted_as)
        if demand is None:
            self._give_back(arrival)
            return
        demand.asked.discard(arrival.source)
        demand.arrivals.append(arrival)
        demand.loss = None
        self._landing.start(arrival, data)
        self._advance(demand)

    def recalled(self, arrival: Arrival) -> None:
        demand = self._holding(arrival)
        if demand and not demand.calls:
            demand.arrivals.remove(arrival)
            self._give_back(arrival)
            self._advance(demand)

    def lost(self, arrival: Arrival) -> None:
        if demand := self._holding(arrival):
            demand.arrivals.remove(arrival)
            self._landing.vacate(arrival)
            arrival.end()
            if len(demand.arrivals) < max(len(demand.calls), 1):
                demand.loss = _lost(arrival)
            self._advance(demand)

    def cut_off(self, source: Source) -> None:
        """The link to `source` is down. Its transfers start afresh on the next one."""
        for demand in self._by_key.values():
            demand.asked.discard(source)
        for arrival in list(source.arrivals.values()):
            if arrival.phase is Phase.FETCHING:
                self._landing.vacate(arrival)
            elif arrival.abort:
                arrival.abort()
        self.advance_all()

    def _landed(self, arrival: Arrival, outcome: Outcome) -> None:
        if outcome is Outcome.GONE:
            self.lost(arrival)
        elif demand := self._holding(arrival):
            self._advance(demand)

    def _bounced(self, arrival: Arrival, call: Call, outcome: Outcome) -> None:
        if outcome is Outcome.DONE:
            if record := self._landing.open_record(arrival, 0):
                self._handover.lend(arrival, record, call)
            else:
                self._give_back(arrival)
                call.answer(Failure.of(PoolFull, "the edge is out of records; raise its inFlight"))
        elif outcome is Outcome.GONE or not arrival.source.listed:
            arrival.end()
            call.answer(_lost(arrival))
        else:
            demand = self._renew(arrival.wanted_as)
            demand.arrivals.insert(0, arrival)
            if call.withdraw:
                call.answer(Again())
            self._advance(demand)

    # Deciding

    def _advance(self, demand: Demand) -> None:
        had_calls = bool(demand.calls)
        for arrival in list(demand.arrivals):
            if arrival.phase is Phase.CLAIMED and arrival.source.link:
                self._find_room(arrival, demand)
            if arrival.phase is Phase.LANDED and demand.calls:
                demand.arrivals.remove(arrival)
                self._handover.lend(arrival, self._landing.detach(arrival), demand.calls.popleft())
        if demand.loss and demand.calls:
            demand.calls.popleft().answer(demand.loss)
            demand.loss = None
        if had_calls and not demand.calls:
            self._close(demand)
        elif demand.key is None:
            self._ask_for_offers(demand)
        elif demand.coming < max(len(demand.calls), 1):
            for source in self._sources.values():
                if source.link and source not in demand.asked:
                    demand.asked.add(source)
                    source.tell(peer.Want(demand.key))

    def _find_room(self, arrival: Arrival, demand: Demand) -> None:
        if self._landing.start(arrival):
            return
        if len(demand.calls) <= sum(other.record is not None for other in demand.arrivals):
            return
        call = demand.calls[0]
        if call.timeout >= _EVICTING_TIMEOUT:
            for other in list(self._landing.placed):
                if other.phase is Phase.LANDED and other.source.link:
                    self._landing.vacate(other)
                    if self._landing.start(arrival):
                        return
        # A poll can leave it for later, if payloads fetched ahead are about to make way.
        if call.timeout > 0 or not self._landing.placed:
            demand.arrivals.remove(arrival)
            self._bounce.start(arrival, demand.calls.popleft())

    def _ask_for_offers(self, demand: Demand) -> None:
        now = self._clock()
        missing = len(demand.calls) - demand.coming
        if missing <= 0 or self.draining:
            return
        prompt = [s for s in self._sources.values() if not s.asks or now - s.asks[0] < ASK_SECONDS]
        missing -= sum(len(source.asks) for source in prompt)
        if offering := [source for source in prompt if source.oldest_offer is not None]:
            for _ in range(missing):
                source = min(offering, key=lambda s: (len(s.asks), s.oldest_offer))
                source.asks.append(now)
                source.tell(peer.Ask())

    def _renew(self, key: str | None) -> Demand:
        if key not in self._by_key:
            self._by_key[key] = Demand(key, 0.0)
        demand = self._by_key[key]
        demand.renewed = self._clock()
        return demand

    def _holding(self, arrival: Arrival) -> Demand | None:
        demand = self._by_key.get(arrival.wanted_as)
        return demand if demand and arrival in demand.arrivals else None

    def _withdraw(self, demand: Demand, call: Call) -> Failure:
        demand.calls.remove(call)
        demand.renewed = self._clock()
        reason = self._why_nothing_came(demand)
        return Failure.of(Timeout, f"nothing arrived within {call.timeout:.3g}s: {reason}")

    def _why_nothing_came(self, demand: Demand) -> str:
        stage = self._edge.stage
        if demand.arrivals:
            pod = demand.arrivals[0].source.pod
            return f"it is on its way from {pod}; call again, or raise the timeout"
        if demand.key is None and self.draining:
            return "this pod is stopping, and takes no more offers"
        connected = sum(source.link is not None for source in self._sources.values())
        if not connected:
            return f"no pod of {stage} is connected; see `kubectl describe stagepipeline`"
        deed = "offers anything" if demand.key is None else "put this key"
        return (
            f"{connected} of {len(self._sources)} senders are connected;"
            f" check that {stage} {deed}, or raise the timeout"
        )

    def _close(self, demand: Demand) -> None:
        del self._by_key[demand.key]
        if demand.key is not None:
            for source in demand.asked:
                source.tell(peer.Unwant(demand.key))
        for arrival in demand.arrivals:
            self._give_back(arrival)

    def _give_back(self, arrival: Arrival) -> None:
        self._landing.vacate(arrival)
        arrival.end()
        arrival.source.tell(peer.GiveBack(arrival.id))


def _lost(arrival: Arrival) -> Failure:
    fate = "expired, withdrew or lost it" if arrival.source.listed else "is gone"
    reason = f"{arrival.source.pod} held the only copy of {arrival.key!r}, and {fate}"
    return Failure.of(PayloadLost, f"{reason}; send it again")
