"""Who holds each payload, and what happens to it next. Every delivery decision is made here.

The ledger does no I/O and reads no clock of its own: the agent feeds it messages and ticks, and it
answers through the small interfaces in `interfaces`. So tests drive it on virtual time.

    sending     Intake and Credits (room) ─► Outbox, Custody (claims) ─► Reads, Drafts, Pins (bytes)
                OfferQueue, Rotation, Subscriptions: what receivers want, and what they are told
                Streams, Search: flow control and aborts; Tally: what became of it all
                Remotes: payloads that lie in ranks' own pools
    receiving   Inbox (senders) ─► Demands and Shelves (who waits for what)
                ─► Express, Landing or Bounce (bytes) ─► Handover (receipts)
    both        Loans (what clients hold), Mail (what they are told unasked)
"""
