"""A get that names its sender, and what else agents pass on for a KV connector."""

import asyncio
import urllib.request

import pytest
from msgspec.structs import replace

import stagewire
from dev.rig import wait_until
from stagewire.protocol import local
from tests.process.helpers import KiB, outbound, payload, program


def test_only_the_named_pod_is_asked(edge):
    _, first, second, b = edge(senders=2)
    first.wire.put("b", "k", "first's")
    with pytest.raises(stagewire.Timeout):
        b.wire.get("a", "k", 0.2, sender=second.wire.id)
    second.wire.put("b", "k", "second's")
    assert (
        asyncio.run(stagewire.AsyncWire(b.wire).get("a", "k", sender=second.wire.id)) == "second's"
    )
    assert b.wire.get("a", "k") == "first's"


def test_a_plain_get_after_a_named_one_asks_everyone(edge):
    _, first, second, b = edge(senders=2)
    with pytest.raises(stagewire.Timeout):
        b.wire.get("a", "k", 0.1, sender=second.wire.id)
    first.wire.put("b", "k", 1)
    assert b.wire.get("a", "k") == 1


def test_a_senders_end_fails_what_it_had_not_put_and_spares_the_rest(edge):
    _, a, b = edge()
    with program(a, "wire.put('b', 'kept', 1); print(wire.id); input()") as sender:
        name = sender.stdout.readline().strip()
        waiting = [b.wire.start_get("a", "never", sender=name) for _ in range(2)]
        wait_until(lambda: outbound(a).subscriptions)
    for transfer in waiting:
        with pytest.raises(stagewire.PayloadLost, match="the program that was to put it has ended"):
            transfer.result()
    assert b.wire.get("a", "kept", sender=name) == 1


@pytest.mark.parametrize("size", [KiB, 900 * KiB])
def test_an_evictable_put_that_was_read_is_not_waited_for_until_it_is_put_again(edge, size):
    _, a, b, other = edge(receivers=2)
    for _ in range(2):
        a.wire.put("b", "k", payload("k", size), evictable=True, readers=2)
        other.wire.decline("a", "k")
        assert len(b.wire.get("a", "k", sender=a.wire.id)) == size
        with pytest.raises(stagewire.PayloadLost, match="it has been read already"):
            b.wire.get("a", "k", sender=a.wire.id)


def test_a_pod_that_is_cut_off_or_gone_is_not_waited_for(edge):
    rig, a, b = edge()
    name = a.wire.id
    waiting = b.wire.start_get("a", "k", sender=name)
    wait_until(lambda: outbound(a).subscriptions)
    a.kill()
    with pytest.raises(stagewire.PayloadLost, match="cannot be reached"):
        waiting.result()
    rig.remove(a)
    rig.wait_connected()
    with pytest.raises(stagewire.PayloadLost, match="is gone"):
        b.wire.get("a", "k", sender=name)


@pytest.mark.parametrize(
    "sender", ["", "prefill-0", 7, f"{'0' * 36}/{'f' * 16}", f"{'0' * 36}/{'0' * 16}"]
)
def test_a_sender_that_is_no_id_is_refused_at_once(edge, sender):
    _, _, b = edge()
    for call in (b.wire.get, b.wire.start_get):
        with pytest.raises(ValueError, match="the `id` of another stage's wire"):
            call("a", "k", sender=sender)


def test_senders_learn_of_receivers_ranks_also_after_a_restart(edge):
    _, a, one, two = edge(receivers=2)
    for pod, ranks in ((one, 4), (two, 2)):
        pod.wire.client.call(local.Load("", 0, 0, ranks=ranks), 5)
    wait_until(lambda: outbound(a).ranks == (2, 4))
    a.restart()
    wait_until(lambda: outbound(a).ranks == (2, 4))


def test_a_server_is_released_when_no_router_uses_it_and_it_has_no_request(edge, background):
    rig, _, b = edge()

    def set_in_use(in_use):
        rig.reroute = lambda routes: replace(routes, in_use=in_use)
        rig.push()
        rig.wait_connected()

    def is_released_within_two_ticks():
        with pytest.raises(stagewire.Timeout):
            b.wire.get("a", "nothing", 0.6)
        return b.wire.figures().released

    set_in_use(True)
    hook = background(urllib.request.urlopen, f"http://{b.host}:{b.ports.metrics}/released")
    b.wire.client.call(local.Drain(), 5)
    assert not is_released_within_two_ticks()
    b.wire.report_load(executing=1)
    set_in_use(False)
    assert not is_released_within_two_ticks()
    b.wire.report_load()
    assert hook.result(30).status == 200
    assert b.wire.figures().released
