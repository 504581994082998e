"""`stagewire run` when it is killed, has company, or runs short of something."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from dev.rig import wait_until
from stagewire_operator.local import RunFailed, limits, shortages
from stagewire_operator.local.ports import PortsOfOthers
from tests.specs import edge, manifest
from tests.unit.planning import settled

STAGEWIRE = Path(sys.executable).with_name("stagewire")
# As vLLM does, it leaves a process that is not the run's child, and a file in /dev/shm.
UNTIDY = """
import os, signal, subprocess, stagewire
from multiprocessing.shared_memory import SharedMemory
signal.signal(signal.SIGTERM, signal.SIG_IGN)
wire, memory = stagewire.connect(), SharedMemory(create=True, size=1)
subprocess.Popen(["sleep", "100"], start_new_session=True)
print("up", os.environ["STAGEWIRE_SOCKET"], memory.name)
signal.pause()
"""
WAITS = "import os, signal; print('up', os.environ['STAGEWIRE_SOCKET']); signal.pause()"


def pipeline(source="", size="1Mi", **fields):
    main = {"name": "main", "command": ["python", "-c", source]}
    pod = {"containers": [main], "restartPolicy": "Never"}
    stage = {"name": "a", "template": {"spec": pod}, **fields}
    return manifest([stage], [edge("a", "a", payloadSize=size)])


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(document, *options, prefix=()):
            (tmp_path / "p.json").write_text(json.dumps(document))
            argv = [*prefix, STAGEWIRE, "run", "p.json", *options]
            output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            process = subprocess.Popen(argv, cwd=tmp_path, start_new_session=True, **output)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def line_with(process, text):
    return next(line for line in process.stdout if text in line)


def folder_of(agent_socket):
    return Path(*Path(agent_socket).parts[:4])


def only_error(process):
    """Its one line, but for those that list the pods."""
    said = [line for line in process.stdout if ": pool " not in line]
    assert process.wait() == 1
    assert len(said) == 1, said
    return said[0]


def in_own(namespaces, script):
    return "unshare", *namespaces.split(), "sh", "-ec", f'{script}; exec "$@"', "sh"


@pytest.mark.parametrize("victim", ["command", "process group", "child"])
def test_a_killed_run_leaves_no_process_and_no_memory(start, own_processes, victim):
    run = start(pipeline(UNTIDY))
    *_, agent_socket, memory = line_with(run, "] up").split()
    assert folder_of(agent_socket).is_dir()
    (child,) = psutil.Process(run.pid).children()
    assert child.name() != psutil.Process(run.pid).name()
    os.kill({"command": run.pid, "process group": -run.pid, "child": child.pid}[victim], 9)
    wait_until(lambda: not own_processes(), "its processes to end")
    assert not folder_of(agent_socket).exists()
    assert not Path("/dev/shm", memory).exists()
    assert run.wait() == (137 if victim == "child" else -9)


def test_a_run_whose_output_nobody_reads_can_be_killed(start, own_processes):
    run = start(pipeline("print('up')\nwhile True: print('x' * 9999)"))
    line_with(run, "] up")
    (child,) = psutil.Process(run.pid).children()
    wait_until(lambda: "pipe_write" in Path(f"/proc/{child.pid}/wchan").read_text())
    run.kill()
    wait_until(lambda: not own_processes(), "its processes to end")


def test_the_next_run_frees_what_is_abandoned_and_no_living_runs_pools(start):
    living, doomed = start(pipeline(WAITS)), start(pipeline(WAITS))
    kept, left = (folder_of(line_with(run, "] up").split()[-1]) for run in (living, doomed))
    both = [parent := psutil.Process(doomed.pid), *parent.children()]
    for process in both:  # so that neither can clean up after the other
        process.suspend()
    wait_until(lambda: {process.status() for process in both} == {psutil.STATUS_STOPPED})
    assert list(left.rglob("pool"))
    for process in reversed(both):
        process.kill()
    doomed.communicate()
    assert start(pipeline()).wait() == 0
    assert not left.exists()
    assert list(kept.rglob("pool"))
    living.terminate()
    living.communicate()


def test_a_signal_to_both_of_its_processes_still_lets_programs_finish(start):
    source = "import signal; signal.pthread_sigmask(0, [15]); print('up'); signal.sigwait([15])"
    run = start(pipeline(f"{source}; print('finished')"))
    line_with(run, "] up")
    (child,) = psutil.Process(run.pid).children()
    child.terminate()
    run.terminate()
    assert "[a-0] finished" in run.communicate()[0]


def test_two_runs_get_different_ports_though_neither_has_bound_its_own_yet(start):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    source = "import os, signal; print('up', os.environ['STAGEWIRE_PORT_HTTP']); signal.pause()"
    document = pipeline(source, ports=[{"name": "http", "port": port}])
    runs, said = [start(document), start(document)], ""
    for run in runs:
        for line in run.stdout:
            said += line
            if "] up" in line:
                break
    (other,) = {*map(int, re.findall(r"\] up (\d+)", said))} - {port}
    assert f"] up {port}\n" in said
    assert said.count(f"port {port} is not available, so stage a gets {other}") == 1


def test_a_port_is_passed_over_if_it_is_reserved_or_taken_where_the_api_listens():
    first, second = PortsOfOthers("127.0.0.1"), PortsOfOthers("127.0.0.1")
    with socket.create_server(("127.0.0.2", 0)) as server:
        port = server.getsockname()[1]
        assert port in PortsOfOthers("127.0.0.2")
        assert port not in first
    assert port in second
    first.release()
    assert port not in second
    second.release()


@pytest.mark.parametrize(
    ("limit", "fields", "named", "remedy"),
    [
        ("--nofile=12", {}, "file descriptors", "ulimit -n"),
        ("--nofile=64", {"replicas": 12}, "file descriptors", "ulimit -n"),
        ("--as=1500000000", {"size": "200Mi"}, "out of memory", "ulimit -v"),
        ("--fsize=1000000", {"replicas": 2}, "a file is larger", "ulimit -f"),
    ],
)
def test_a_limit_of_the_process_is_named(start, limit, fields, named, remedy):
    said = only_error(start(pipeline(**fields), prefix=["prlimit", limit]))
    assert named in said
    assert remedy in said


def test_a_low_soft_limit_on_descriptors_is_no_obstacle(start):
    assert start(pipeline(replicas=3), prefix=["prlimit", "--nofile=24:4096"]).wait() == 0


def test_too_few_processes_are_named(start):
    # The limit binds neither root nor those two capabilities. The effective user stays.
    nobody = ["setpriv", "--ruid=65534", "--bounding-set=-sys_admin,-sys_resource"]
    prefix = [*(nobody if os.getuid() == 0 else ()), "prlimit", "--nproc=5"]
    assert "ulimit -u" in only_error(start(pipeline(), prefix=prefix))


@pytest.mark.parametrize("script", ["size=8m shm /dev/shm", "size=4k shm /dev/shm; id >/dev/shm/x"])
def test_too_little_shared_memory_is_named(root, start, script):
    said = only_error(start(pipeline(), prefix=in_own("--mount", f"mount -t tmpfs -o {script}")))
    assert "/dev/shm" in said
    assert "remount,size=" in said


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/user/run", "user/memory.max"),
        ("4:memory:/hidden/by/docker", "memory/memory.limit_in_bytes"),
    ],
)
def test_a_cgroups_limit_on_memory_is_named(monkeypatch, tmp_path, line, file):
    for name, text in {"own": line, "user/run/memory.max": "max", file: str(32 << 20)}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_OWN_CGROUPS", tmp_path / "own")
    pods = [pod.plan for pod in settled(pipeline()).live("a")]
    with pytest.raises(RunFailed, match=r"need \d+Mi of memory, and 32Mi is available; close"):
        limits.require_room(pods)
    (tmp_path / file).write_text(str(1 << 30))
    limits.require_room(pods)


def test_a_cgroups_limit_on_processes_is_named(monkeypatch, tmp_path):
    for name, text in {"own": "0::/", "pids.max": "100", "pids.current": "95"}.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_OWN_CGROUPS", tmp_path / "own")
    with pytest.raises(RunFailed, match=r"threads, and may have 5; raise .* limit on PIDs"):
        limits.require_room([pod.plan for pod in settled(pipeline()).live("a")])


def test_only_the_kernels_kill_is_put_down_to_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(shortages, "_COUNTERS", counters := tmp_path / "vmstat")
    counters.write_text("pgfault 1\noom_kill 3\n")
    kills = shortages.OomKills()
    assert kills.explain(137) == ""
    counters.write_text("pgfault 1\noom_kill 4\n")
    assert "out of memory, so the kernel killed it" in kills.explain(137)
    assert kills.explain(1) == ""


def test_too_few_ports_are_named(own_network, start):
    Path("/proc/sys/net/ipv4/ip_unprivileged_port_start").write_text("29999")  # of this namespace
    said = only_error(start(pipeline(), prefix=["setpriv", "--bounding-set=-net_bind_service"]))
    assert "too few of the ports from 20000 to 29999 are free; stop what holds them" in said


@pytest.mark.parametrize(
    ("source", "remedy"),
    [
        ("[open('/dev/null') for _ in range(999)]", "ulimit -n"),
        ("bytes(1 << 60)", "close other programs"),
        (
            "from socket import create_server as s; s((a := s(('127.0.0.1', 0))).getsockname())",
            "ss ",
        ),
    ],
)
def test_what_a_program_runs_short_of_is_named(start, source, remedy):
    run = start(pipeline(source), prefix=["prlimit", "--nofile=256"])
    assert remedy in line_with(run, "[stagewire] a-0: pool") + line_with(run, "[stagewire] a-0: ")
    assert run.wait() == 1


def test_a_program_that_overfills_shared_memory_is_told_so(root, start):
    source = "from multiprocessing.shared_memory import SharedMemory as S; size = 1 << 26\n"
    source += "memory = S(create=True, size=size); memory.buf[:] = bytes(size)"
    run = start(
        pipeline(source), prefix=in_own("--mount", "mount -t tmpfs -o size=32m shm /dev/shm")
    )
    assert "/dev/shm is full" in run.communicate()[0]


@pytest.mark.parametrize(
    "message",
    [
        "    data = sock.recv(1)\nBlockingIOError: [Errno 11] Resource temporarily unavailable",
        "OSError: [Errno 28] No space left on device: '/home/me/model'",
    ],
)
def test_a_like_error_is_not_taken_for_a_shortage(message):
    assert shortages.shortage_at_exit(1, message) == ""


def test_an_agent_that_fails_for_another_reason_shows_its_output(start):
    run = start(pipeline(), prefix=["env", "STAGEWIRE_LOG_LEVEL=loud"])
    said = run.communicate()[0]
    assert "[a-0 agent] ValueError: Unknown level: 'LOUD'" in said
    assert said.endswith("the agent of a-0 could not start: exit status 1\n")


@pytest.mark.parametrize("limit", ["watches", "instances"])
def test_with_no_inotify_left_it_says_so_and_still_reloads(root, start, tmp_path, limit):
    script = f"echo 0 >/proc/sys/user/max_inotify_{limit}"  # of the new user namespace alone
    run = start(pipeline("import mine"), "--reload", prefix=in_own("--map-root-user", script))
    assert f"sysctl fs.inotify.max_user_{limit}" in line_with(run, "out of inotify")
    line_with(run, "a-0 exited")
    (tmp_path / "mine.py").write_text("print('edited')")
    line_with(run, "[a-0] edited")
