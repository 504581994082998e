"""A sender's end of one edge.

outbox         a payload's life: published, claimed, and delivered or dropped
admission      which call gets room next
eviction       what is dropped to make room
storage        the records that hold the bytes, from their grant until they are freed
payloads       the types, and an index of the payloads that can be delivered
subscriptions, dispatch, replies    who gets a put or a batch; an offer; a reply
policies, zones, offer_queue        whom an offer is set aside for, and the order of offers
requests       cancelling them, and bringing one request's offers to one replica of a join
streams        flow control, and aborts; `kept_batches` is for those that a Stage has read
previews, sharing, remotes          bytes that are read while written, mapped, or by an engine
stats          counts and traces
"""
