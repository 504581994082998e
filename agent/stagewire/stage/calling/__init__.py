"""A Caller.

caller ─► admission ─► request_input  wait for a place, send the input, and keep a copy
receiving ─► replies ─► calls         collect the results, for the program to read
losses ─► in_flight ─► attempts       notice that a request is lost, and replay it
whereabouts                           find the stage that has a request which is timing out
progress                              pass handlers' progress to the program
resuming                              give each result once, though a replay may repeat it
"""
