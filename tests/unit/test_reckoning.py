import pytest

from bench.soak.reckoning import Log, Reckoning

OFFERED = ["0 try k good 10 offer", "0 sent k"]
GOT = ["1 got k", "1 had k good"]
POLLING = ["0 began", *(f"{second} failed" for second in range(2, 99, 2))]

CASES = {
    "nothing amiss": ([Log(OFFERED, 9), Log(GOT, 9)], []),
    "other bytes": ([Log(OFFERED), Log(["1 got k", "1 had k bad"])], ["wrong"]),
    "never sent": ([Log(GOT)], ["wrong"]),
    "never got": ([Log(OFFERED)], ["lost"]),
    "held at a destruction": ([Log(OFFERED, 9, 9)], ["lost with a destroyed pod"]),
    "missing long before one": ([Log(OFFERED, None, 99)], ["lost"]),
    "twice": ([Log(OFFERED), Log(GOT), Log(["5 got k"])], ["doubled"]),
    "again after a destruction": (
        [Log(OFFERED), Log(["5 got k"]), Log(GOT, 2, 2)],
        ["doubled after a receiver's pod was destroyed"],
    ),
    "again before one": ([Log(OFFERED), Log(GOT, 9, 9), Log(["5 got k"])], ["doubled"]),
    "long before one": ([Log(OFFERED), Log(GOT, None, 98), Log(["99 got k"])], ["doubled"]),
    "a slow call": ([Log(["0 began", "40 failed"], 41)], ["hangs"]),
    "a call that never returns": ([Log(["0 began"], 40)], ["hangs"]),
    "only timeouts": ([Log(POLLING, 99)], ["stalls"]),
}


@pytest.mark.parametrize("case", CASES)
def test_the_soaks_reckoning(case):
    logs, faults = CASES[case]
    reckoning = Reckoning()
    for log in logs:
        reckoning.read(log)
    counts = list(reckoning.figures().items())[4:]
    assert [name for name, count in counts if count and "seconds" not in name] == faults
