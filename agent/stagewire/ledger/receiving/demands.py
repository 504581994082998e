"""Matching a receiver's calls with its senders' payloads.

Every event ends in `_advance`, which does whatever the demand's state now allows: find room for
what is claimed, hand over what has landed, and ask for what is still missing.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from functools import partial

from stagewire.errors import PoolFull, StreamAborted
from stagewire.ledger.interfaces import Call, Outcome, Time
from stagewire.ledger.receiving import failures
from stagewire.ledger.receiving.arrivals import Arrival, Demand, Phase, Source
from stagewire.ledger.receiving.bounce import Bounce
from stagewire.ledger.receiving.express import Express
from stagewire.ledger.receiving.handover import Handover
from stagewire.ledger.receiving.landing import Landing
from stagewire.ledger.receiving.shelves import Shelves
from stagewire.pool.region import Region
from stagewire.pool.watches import Watches
from stagewire.protocol import MAX_AWAITED, peer
from stagewire.protocol.figures import Sighting
from stagewire.protocol.framing import LARGEST_BATCH
from stagewire.protocol.keys import MARK, QUEUES, plain
from stagewire.protocol.local import Again, Failure, Loan, Receive

LAPSE_SECONDS = 3.0  # a demand that nobody renews for this long is given up
# Shorter calls evict nothing, or a loop over two keys could keep evicting each for the other.
_EVICTING_TIMEOUT = 0.5


class Demands:
    def __init__(
        self,
        region: Region,
        sources: Mapping[str, Source],
        handover: Handover,
        express: Express,
        watches: Watches,
        time: Time,
    ) -> None:
        self.shelves = Shelves(time, self.advance_offers)
        self._stage = region.layout.edge.stage
        self._sources = sources
        self._handover = handover
        self._express = express
        self._watches = watches
        self._clock = time.now
        self._unix_offset = time.unix_offset
        self._want_numbers = itertools.count(1)
        self._landing = Landing(region, time.now, self._landed)
        self._bounce = Bounce(region, time.now, self._bounced)
        self._by_key: OrderedDict[str | None, Demand] = OrderedDict()  # least lately renewed first

    def __len__(self) -> int:
        return len(self._by_key) - sum(key in self._by_key for key in QUEUES)

    @property
    def waiting(self) -> int:
        return sum(len(each.calls) for key, each in self._by_key.items() if key not in QUEUES)

    def trace(self, key: str) -> Iterator[Sighting]:
        for demand in (d for name, d in self._by_key.items() if name and plain(name) == key):
            began = min((call.began for call in demand.calls), default=demand.renewed)
            since = began + self._unix_offset
            yield Sighting(self._stage, "awaited" if demand.calls else "polled", since)
            for arrival in demand.arrivals:
                yield Sighting(self._stage, "arriving", since, arrival.size, arrival.source.uid)

    def wait(self, call: Call, request: Receive) -> None:
        if len(self._by_key) >= MAX_AWAITED and request.key not in self._by_key:
            call.answer(failures.TOO_MANY_KEYS)
            return
        demand = self._renew(key := request.key)
        if key is None:
            call.ahead = request.ahead
        elif request.sender:
            demand.pinned = request
        call.hold = request.hold
        demand.calls.append(call)
        call.withdraw = partial(self._withdraw, demand, call)
        if key is None or demand.arrivals or demand.loss or demand.pinned:
            self._advance(demand)
        else:
            self._subscribe(demand, key)

    def advance(self, key: str | None) -> None:
        if demand := self._by_key.get(key):
            self._advance(demand)

    def advance_offers(self) -> None:
        self.advance(None)

    def advance_all(self) -> None:
        for key in list(self._by_key):
            self.advance(key)

    def lapse(self, idle_seconds: float = LAPSE_SECONDS) -> None:
        cutoff = self._clock() - idle_seconds
        for _ in range(len(self._by_key)):
            demand = next(iter(self._by_key.values()))
            if demand.renewed > cutoff:
                return
            if demand.calls:
                self._renew(demand.key)
            else:
                self._close(demand)

    def refuse_all(self, failure: Failure) -> None:
        """End every call with `failure`, and make every poll ask again."""
        for demand in self._by_key.values():
            while demand.calls:
                demand.calls.pop(0).answer(failure)
        for call in list(self._bounce.calls):
            call.refuse(failure)
        if self._by_key:
            self._watches.stir()
        for demand in list(self._by_key.values()):
            self._close(demand)

    # What happens to arrivals

    def claimed(self, arrival: Arrival, want: int = 0) -> None:
        demand = self._by_key.get(arrival.wanted_as)
        if demand is None:
            self._give_back(arrival)
            return
        if demand.asked.get(arrival.source) == want:
            del demand.asked[arrival.source]
        demand.loss = None
        if len(demand.calls) == 1 and not demand.arrivals and self._hand_over(arrival, demand):
            self._close(demand)
            return
        if arrival not in demand.arrivals:
            self._drop_previews(demand)
            demand.arrivals.append(arrival)
        self._advance(demand)

    def previewed(self, arrival: Arrival) -> None:
        demand = self._by_key.get(arrival.key)
        if demand and not demand.arrivals and self._landing.start(arrival):
            demand.arrivals.append(arrival)
        else:
            arrival.end()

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
            if not arrival.previewed and len(demand.arrivals) < max(len(demand.calls), 1):
                demand.loss = failures.lost(arrival)
            self._advance(demand)

    def ended(self, source: Source, message: peer.Ended) -> None:
        if (demand := self._by_key.get(message.key)) and demand.asked.pop(source, None):
            demand.loss = Failure.of(StreamAborted, message.reason)
            if demand.calls:
                self._advance(demand)

    def abort(self, key: str, reason: str) -> None:
        if (demand := self._by_key.get(key)) and demand.calls:
            demand.loss = Failure.of(StreamAborted, reason)
            self._advance(demand)

    def cut_off(self, source: Source) -> None:
        """The link to `source` is down. Its transfers start afresh on the next one."""
        self.shelves.clear(source)
        for demand in self._by_key.values():
            demand.asked.pop(source, None)
        for arrival in list(source.arrivals.values()):
            if arrival.previewed:
                self.lost(arrival)
            elif arrival.phase is Phase.FETCHING:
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
        if outcome in (Outcome.DONE, Outcome.DAMAGED):
            arrival.damaged = outcome is Outcome.DAMAGED
            if record := self._landing.open_record(arrival, 0):
                call.answer(self._handover.lend(arrival, record, call))
            else:
                self._give_back(arrival)
                call.answer(Failure.of(PoolFull, "the edge is out of records; raise its inFlight"))
        elif outcome is Outcome.GONE or not arrival.source.listed:
            arrival.end()
            call.answer(failures.lost(arrival))
        else:
            demand = self._renew(arrival.wanted_as)
            demand.arrivals.insert(0, arrival)
            if call.withdraw:
                call.answer(Again())
            self._advance(demand)

    # Deciding

    def _advance(self, demand: Demand) -> None:
        calls, had_calls = demand.calls, bool(demand.calls)
        while demand.key is None and len(calls) > demand.coming:
            if (offer := self.shelves.next_for_call(calls[0].ahead)) is None:
                break
            demand.arrivals.append(offer)
        for arrival in list(demand.arrivals):
            if arrival.previewed or (calls and self._hand_over(arrival, demand)):
                continue
            if arrival.phase is Phase.CLAIMED and arrival.source.link:
                self._find_room(arrival, demand)
        if (pin := demand.pinned) and not demand.arrivals and pin.sender not in self._sources:
            demand.loss = failures.SENDER_GONE
        if demand.loss and calls:
            calls.pop(0).answer(demand.loss)
            demand.loss = None
        if had_calls and not calls:
            self._close(demand)
            return
        if demand.key is not None and demand.coming < max(len(calls), 1):
            self._subscribe(demand, demand.key)
        if (demand.watch is not None or not calls) and self._has_news(demand):
            self._alert(demand)
            self._watches.stir()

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
            self._bounce.start(arrival, demand.calls.pop(0))

    def _hand_over(self, arrival: Arrival, demand: Demand) -> bool:
        """Give it to the first call, if all of it is here."""
        call, loan = demand.calls[0], None
        if arrival.data and (call.hold or arrival.key.startswith(MARK)):
            loan = self._express.lend_for_long(arrival, call)
        elif arrival.data:
            loan = self._express.lend(arrival)
        elif arrival.phase is Phase.LANDED:
            loan = self._handover.lend(arrival, self._landing.detach(arrival), call)
        if loan is None:
            return False
        del demand.calls[0]
        if demand.arrivals:
            demand.arrivals.remove(arrival)
        if call.ahead and not demand.calls and not demand.arrivals:
            loan.ahead = self._lend_ahead(call.ahead)
        call.answer(loan)
        return True

    def _lend_ahead(self, count: int) -> list[Loan]:
        loans: list[Loan] = []
        room = LARGEST_BATCH
        while len(loans) < count and room > 0 and (offer := self.shelves.peek()):
            if (loan := self._express.lend(offer, ahead=True)) is None:
                break
            loans.append(loan)
            room -= offer.source.shelf.popleft().size
        self.shelves.restock(count)
        return loans

    def _subscribe(self, demand: Demand, key: str) -> None:
        digest, pin, everyone = hash(key), demand.pinned, key.startswith(MARK)
        named = self._sources.get(pin.sender) if pin else None
        for source in filter(None, [named]) if pin else self._sources.values():
            may_have = everyone or source.keys is None or digest in source.keys
            if may_have and source.link and source not in demand.asked:
                demand.asked[source] = number = next(self._want_numbers)
                source.link.send(peer.Want(key, number, *((pin.stream, pin.writer) if pin else ())))

    def _renew(self, key: str | None) -> Demand:
        if demand := self._by_key.get(key):
            self._by_key.move_to_end(key)
        else:
            demand = self._by_key[key] = Demand(key)
        demand.renewed = self._clock()
        return demand

    def _holding(self, arrival: Arrival) -> Demand | None:
        demand = self._by_key.get(arrival.wanted_as)
        return demand if demand and arrival in demand.arrivals else None

    def _withdraw(self, demand: Demand, call: Call) -> Failure:
        demand.calls.remove(call)
        self._renew(demand.key)
        sources = self._sources.values()
        failure = failures.nothing_came(call, demand, self._stage, sources, self.shelves)
        if call.timeout == 0 and not self._has_news(demand):
            if demand.watch is None:
                demand.watch = self._watches.choose()
            failure.watch = demand.watch, self._watches.read(demand.watch)
        return failure

    def _has_news(self, demand: Demand) -> bool:
        """Whether a poll might do anything but miss."""
        return bool(demand.arrivals or demand.loss or (demand.key is None and self.shelves))

    def _alert(self, demand: Demand) -> None:
        if demand.watch is not None:
            self._watches.alert(demand.watch)
            demand.watch = None

    def _close(self, demand: Demand) -> None:
        del self._by_key[demand.key]
        self._alert(demand)
        if demand.key is not None:
            for source in demand.asked:
                source.tell(peer.Unwant(demand.key))
        for arrival in demand.arrivals:
            self._give_back(arrival)

    def _drop_previews(self, demand: Demand) -> None:
        for arrival in [arrival for arrival in demand.arrivals if arrival.previewed]:
            demand.arrivals.remove(arrival)
            self._give_back(arrival)

    def _give_back(self, arrival: Arrival) -> None:
        self._landing.vacate(arrival)
        arrival.source.give_back(arrival)
        if arrival.offered:
            self.shelves.note(arrival.source)
