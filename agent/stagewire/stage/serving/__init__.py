"""A Stage. Its handler runs on threads or on an event loop, and all else on the progress thread.

    stage ─► worker                       the options; and one run, from its start to its stop
    acceptors ─► job ─► gathering ─► inputs    claim a request, and get its data
    joining ─► claims, tally              in a join, ask for the other inputs, and count them
    scheduler ─► runners ─► execution     choose a batch, and call the handler
    job ─► addressing ─► forwarding       send its results, and with `progress` its progress

`pace` decides how many requests to claim ahead, and `watchdog` when a handler has hung. `joins` has
what a worker knows of all its joins.
"""
