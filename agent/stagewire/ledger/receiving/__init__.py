"""A receiver's end of one edge.

inbox      which senders there are, and what they say
matching   which call gets which claimed payload, and what to ask the senders for
prefetch   which sender has the first offer, and the small ones that are claimed ahead
workers    filling a Stage's slots, by credits that stand at its senders
fetching   a large payload's bytes, into the pool; `bounce` is for when there is no room
acks       leasing a payload to a program, and telling the sender what became of it
inbound    the types
failures   what a call is told when it gets nothing
"""
