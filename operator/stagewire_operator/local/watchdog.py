"""Cleaning up after a run that is killed.

A process that gets SIGKILL can free nothing, so the command forks. The parent only passes signals
on and waits. The child runs the pipeline, in a session of its own, so that a signal to the parent's
process group misses it. Whichever outlives the other kills every descendant, and removes the pools.
"""

import contextlib
import os
import shutil
import signal
import sys
from pathlib import Path
from typing import NoReturn

from stagewire_operator.local import prctl
from stagewire_operator.local.orphans import kill_orphans
from stagewire_operator.local.process import say
from stagewire_operator.local.shortages import OomKills

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
KILL_PROGRAMS = signal.SIGUSR2  # what the child gets for a second of those
_PARENT_DIED = signal.SIGUSR1


def fork_watchdog(folder: Path) -> None:
    """Returns in the child. The parent raises SystemExit, with the child's status."""

    def clean_up(*_: object) -> NoReturn:
        kill_orphans()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(128 + signal.SIGKILL)

    parent = os.getpid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, a child's status is lost
    prctl.adopt_orphans()
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # until each process has its handlers
    if child := os.fork():
        sys.exit(_watch(child))
    os.setsid()
    prctl.adopt_orphans()
    prctl.set_name("pipeline")  # so that `killall stagewire` leaves one of the two
    signal.signal(_PARENT_DIED, clean_up)
    prctl.signal_when_parent_dies(_PARENT_DIED)
    if os.getppid() != parent:
        clean_up()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _watch(child: int) -> int:
    received: list[int] = []

    def pass_on(signum: int, _: object) -> None:
        received.append(signum)
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, KILL_PROGRAMS if received[1:] else signum)

    oom_kills = OomKills()
    for signum in STOP_SIGNALS:
        signal.signal(signum, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    kill_orphans()
    if status >= 0:
        return status
    if received:  # before it had its handlers, or after
        return 128 + received[0]
    why = oom_kills.explain(128 - status) or signal.strsignal(-status)
    say("stagewire", f"the run ended on signal {-status}: {why}")
    return 128 - status
