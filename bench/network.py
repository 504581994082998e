"""Two network namespaces of our own, joined by a veth pair. They end with this process."""

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator

RECEIVER_HOST, SENDER_HOST = "10.201.0.1", "10.201.0.2"
_INSIDE = "STAGEWIRE_BENCH_NAMESPACE"
# Each with a /sys of its own, which is where UCX looks for devices. A cluster needs the cgroups.
_OWN_SYS = """kept=$(mktemp -d); mount --rbind /sys/fs/cgroup "$kept"; mount -t sysfs sysfs /sys
mount --move "$kept" /sys/fs/cgroup; rmdir "$kept"; exec "$@"
"""
_NEW = ["--net", "--mount", "sh", "-ec", _OWN_SYS, "sh"]
# Of the capped link.
FLOW_MBITS = int(os.environ.get("STAGEWIRE_BENCH_FLOW_MBITS", "400"))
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


def link_for(part: str) -> contextlib.AbstractContextManager[list[str]]:
    """The sender's namespace, on the link that this part of the benchmark uses."""
    return sender_namespace("bbr" if part == "bbr" else "cubic", part if part == "25gbit" else None)


@contextlib.contextmanager
def sender_namespace(congestion_control: str, rate: str | None = None) -> Iterator[list[str]]:
    """Yields what to put before a command to run it in the sender's namespace."""
    hold = ["unshare", *_NEW, "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout is not None
        holder.stdout.readline()
        there = ["nsenter", f"--target={holder.pid}", "--net", "--mount", "--wd"]
        _ip([], f"link add bench type veth peer name bench netns {holder.pid}")
        for prefix, host, other in (
            ([], RECEIVER_HOST, SENDER_HOST),
            (there, SENDER_HOST, RECEIVER_HOST),
        ):
            _ip(prefix, "link set lo up")
            _ip(prefix, f"address add {host}/24 dev bench")
            _ip(prefix, "link set bench up")
            _ip(prefix, f"route replace {other} dev bench congctl {congestion_control}")
        if rate:
            shape = f"tc qdisc add dev bench root tbf rate {rate} burst 4mb limit 16mb"
            subprocess.run([*there, *shape.split()], check=True)
        try:
            yield there
        finally:
            _ip([], "link delete bench")


def cap_connections(there: list[str], device: str = "bench") -> None:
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
