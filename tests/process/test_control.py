"""The operator's connection to an agent breaks, and takes a message with it."""

import contextlib

from dev.rig import wait_until
from tests.process.helpers import ControlProxy, outbound


@contextlib.contextmanager
def losing(proxy):
    proxy.stall_after(0)
    yield
    proxy.cut()
    proxy.resume()


def test_a_lost_assignment_is_sent_again(edge):
    rig, _, b = edge()
    with ControlProxy(rig, b) as proxy:
        with losing(proxy):
            second = rig.add("a")
            wait_until(lambda: second.uid in rig.reports)
        second.wire.put("b", "k", 1)
        assert b.wire.get("a", "k", timeout=30) == 1


def test_a_lost_report_is_asked_for_again(edge):
    rig, a, b = edge()

    def reported():
        return (report := rig.reports.get(a.uid)) and report.receivers["b"]

    with ControlProxy(rig, a) as proxy:
        with losing(proxy):
            b.kill()
            wait_until(lambda: not outbound(a).peers)
            assert reported() != ()
        wait_until(lambda: reported() == (), "the operator to hear that the link is down")
