from bench.soak.reckoning import Log, Reckoning


def test_the_soaks_reckoning_finds_each_kind_of_fault():
    def sent(*keys):
        return [line for key in keys for line in (f"try {key} good 10 offer", f"sent {key}")]

    reckoning = Reckoning()
    for log in (
        Log(sent("fine", "wrong", "twice", "again", "lost")),
        Log(sent("gone"), pod_destroyed=True),
        Log(["got fine", "had fine good", "got wrong", "had wrong bad", "got twice", "slow 99"]),
        Log(["got twice", "got again", "got stranger", "had stranger good", "slow 9"]),
        Log(["got again"], pod_destroyed=True),
    ):
        reckoning.read(log)
    counts = list(reckoning.figures().values())
    assert (counts[0], counts[4:]) == (5, [2, 1, 99, 1, 1, 1, 1])
