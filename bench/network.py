"""Two network namespaces of our own, joined by a veth pair. They end with this process."""

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator

from bench.delay_line import DelayLine
from dev.remote import Remote

RECEIVER_HOST, SENDER_HOST = "10.201.0.1", "10.201.0.2"
DEVICES = "bench", "bench2"  # those addresses are the first's
ROUND_TRIP_MS = float(os.environ.get("STAGEWIRE_BENCH_ROUND_TRIP_MS", "20"))  # of the delayed link
_INSIDE = "STAGEWIRE_BENCH_NAMESPACE"
# Each with a /sys of its own, which is where UCX looks for devices. A cluster needs the cgroups.
_OWN_SYS = """kept=$(mktemp -d); mount --rbind /sys/fs/cgroup "$kept"; mount -t sysfs sysfs /sys
mount --move "$kept" /sys/fs/cgroup; rmdir "$kept"; exec "$@"
"""
_NEW = ["--net", "--mount", "sh", "-ec", _OWN_SYS, "sh"]
# Of the capped link. Shaping costs so much CPU that two cores cannot fill two faster ones.
FLOW_MBITS = int(os.environ.get("STAGEWIRE_BENCH_FLOW_MBITS", "100"))
LINK_MBITS = 16 * FLOW_MBITS
_CLASSES, _SLOW_CLASS = range(256, 512), 512  # two connections may share one


def is_inside() -> bool:
    return _INSIDE in os.environ


def enter_namespace() -> None:
    """Start this program again in a new network namespace, which is the receiver's."""
    if not is_inside():
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        argv = ["unshare", *as_root, *_NEW, sys.executable, *sys.orig_argv[1:]]
        os.execvpe(argv[0], argv, os.environ | {_INSIDE: "1"})


@contextlib.contextmanager
def link_for(part: str) -> Iterator[list[str]]:
    """Yields what to put before a command to run it in the sender's namespace.

    That is on the link which this part of the benchmark uses.
    """
    hold = ["unshare", *_NEW, "sh", "-c", "echo; exec cat"]
    with (
        subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder,
        contextlib.ExitStack() as stack,
    ):
        assert holder.stdout is not None
        holder.stdout.readline()
        there = ["nsenter", f"--target={holder.pid}", "--net", "--mount", "--wd"]
        for number, device in enumerate(DEVICES[: 2 if part == "capped" else 1]):
            if part == "delayed":
                _join_by_delay_line(device, holder.pid, stack)
            else:
                _ip([], f"link add {device} type veth peer name {device} netns {holder.pid}")
            stack.callback(_ip, [], f"link delete {device}")
            _address(there, device, f"10.201.{number}", "bbr" if part == "bbr" else "cubic")
            if part == "capped":
                cap_connections(there, device)
        if part == "25gbit":
            shape = "tc qdisc add dev bench root tbf rate 25gbit burst 4mb limit 16mb"
            subprocess.run([*there, *shape.split()], check=True)
        yield there


def _address(there: list[str], device: str, subnet: str, congestion_control: str) -> None:
    for prefix, own, other in ([], 1, 2), (there, 2, 1):
        _ip(prefix, "link set lo up")
        _ip(prefix, f"address add {subnet}.{own}/24 dev {device}")
        _ip(prefix, f"link set {device} up")
        _ip(prefix, f"route replace {subnet}.{other} dev {device} congctl {congestion_control}")


def _join_by_delay_line(device: str, sender_pid: int, stack: contextlib.ExitStack) -> None:
    _ip([], f"link add near type veth peer name {device}")
    _ip([], f"link add far type veth peer name {device} netns {sender_pid}")
    stack.callback(_ip, [], "link delete far")
    for end in "near", "far":
        _ip([], f"link set {end} up arp off")
    line = stack.enter_context(contextlib.closing(Remote()))
    line.create(DelayLine, ("near", "far"), ROUND_TRIP_MS / 2000)


def cap_connections(there: list[str], device: str) -> None:
    """Shape what leaves that device: a fast link, on which each TCP connection is slow."""
    ceilings = dict.fromkeys(_CLASSES, FLOW_MBITS) | {_SLOW_CLASS: FLOW_MBITS // 10}
    shaping = [
        f"qdisc add dev {device} root handle 1: htb",
        f"class add dev {device} parent 1: classid 1:1 htb rate {LINK_MBITS}mbit"
        " burst 1m cburst 1m quantum 60000",
        *(
            f"class add dev {device} parent 1:1 classid 1:{number:x} htb rate 1mbit"
            f" ceil {mbits}mbit burst 128k cburst 128k quantum 60000"
            for number, mbits in ceilings.items()
        ),
    ]
    subprocess.run([*there, "tc", "-batch", "-"], input="\n".join(shaping), text=True, check=True)
    classes = ", ".join(f"{index} : 1:{number:x}" for index, number in enumerate(_CLASSES))
    hashed = f"jhash tcp sport . tcp dport mod {len(_CLASSES)} map {{ {classes} }}"
    _nft(
        there,
        "add table inet shape",
        "add chain inet shape capped { type filter hook output priority 0; }",
        "add chain inet shape slow { type filter hook output priority 1; }",
        f"add rule inet shape capped oifname {device} meta priority set {hashed}",
    )


def slow_one_connection(there: list[str], port: int) -> None:
    """Of those to that port of the sender, the one that has carried the most."""
    argv = [*there, "ss", "-HOtin", "state", "established", f"sport = :{port}"]
    listing = subprocess.run(argv, capture_output=True, text=True, check=True).stdout
    found = re.findall(rf"{re.escape(RECEIVER_HOST)}\]?:(\d+) .*bytes_sent:(\d+)", listing)
    peer, _ = max(found, key=lambda each: int(each[1]))
    _nft(
        there,
        "flush chain inet shape slow",
        f"add rule inet shape slow tcp sport {port} tcp dport {peer}"
        f" meta priority set 1:{_SLOW_CLASS:x}",
    )


def _nft(prefix: list[str], *commands: str) -> None:
    script = "".join(f"{command}\n" for command in commands)
    subprocess.run([*prefix, "nft", "-f", "-"], input=script, text=True, check=True)


def _ip(prefix: list[str], command: str) -> None:
    subprocess.run([*prefix, "ip", *command.split()], check=True)
