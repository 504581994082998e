"""Prints the transcript of a WAV file as it comes. The file is an argument, or AUDIO; - is stdin.

With neither it only waits, so that on a cluster there is a pod in which to run it.

sample.wav was spoken by the Flite synthesiser.
"""

import os
import signal
import sys

from model import read_windows

import stagewire

if path := " ".join(sys.argv[1:]) or os.environ.get("AUDIO"):
    windows = read_windows(sys.stdin.buffer if path == "-" else path)
    try:
        with stagewire.Caller() as caller:
            for result in caller.submit(chunks=windows):
                print(result.value, end="", flush=True)
    except stagewire.StagewireError as error:
        sys.exit(str(error))
    print()
else:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    signal.pause()
