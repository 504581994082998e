"""Keys and error texts stay text wherever they are shown, and secrets are shown nowhere."""

import base64
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

import stagewire
from dev.rig import wait_until
from stagewire.omni import StagewireConnector
from tests.process.helpers import program

NASTY = 'x\n2099-01-01 ERROR forged \x1b[2J %s {0} $(id) "}'


def test_in_logs_metrics_events_traces_and_errors(edge):
    rig, a, b = edge(ttl="100ms")
    a.wire.put("b", NASTY, 1)
    wait_until(lambda: rig.events)
    with pytest.raises(stagewire.Timeout) as error:
        b.wire.get("a", NASTY, timeout=0)
    metrics = urllib.request.urlopen(f"http://{a.host}:{a.ports.metrics}/metrics").read().decode()
    argv = [sys.executable, "-m", "stagewire.agent", "trace", NASTY]
    trace = subprocess.check_output(argv, env=a.env, text=True)
    assert ("expired" in trace, repr(NASTY) in a.log, "forged" in metrics) == (True, True, False)

    command = Path(f"/proc/{a.process.pid}/cmdline").read_text()
    shown = "\n".join(
        [a.log, b.log, metrics, trace, command, str(error.value), str(rig.events), str(a.env)]
    )
    assert ("\x1b" in shown, "\n2099" in shown) == (False, False)
    spellings = rig.secret.hex(), base64.b64encode(rig.secret).decode(), repr(rig.secret)[2:-1]
    assert not any(each in shown for each in spellings)


def test_in_a_workers_log_and_its_callers_error(make_rig):
    rig = make_rig([{"from": x, "to": y, "payloadSize": "64Ki"} for x, y in ("ab", "ba")])
    a, b = rig.add("a"), rig.add("b")
    rig.wait_connected()
    source = "stagewire.Stage(lambda request: 1 / 0, wire=wire).run()"
    with (
        program(b, source, stderr=subprocess.PIPE) as worker,
        stagewire.Caller(wire=a.wire) as caller,
    ):
        a.wire.offer("b", NASTY, "no request")
        with pytest.raises(stagewire.RequestFailed) as error:
            caller.submit(1, id=NASTY).result()
        worker.terminate()
        shown = worker.stderr.read() + str(error.value)
    assert (shown.count("forged") >= 2, "\x1b" in shown, "\n2099" in shown) == (True, False, False)


def test_a_connectors_token_is_in_no_command_line_environment_or_report(
    own_network, own_processes, caplog
):
    with StagewireConnector(
        {"token": "hunter2", "memory_pool_size": 4096, "host": "127.0.0.1"}
    ) as made:
        assert made.put("0", "1", NASTY, bytes(99999)) == (False, 0, None)
        seen = [(process.cmdline(), environ) for process, environ in own_processes().items()]
        shown = str([made.health(), made.get_connection_info(), seen]) + caplog.text
    assert ("stagewire.agent" in shown, "hunter2" in shown, "\n2099" in shown) == (
        True,
        False,
        False,
    )
