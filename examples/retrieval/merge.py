import stagewire


def merge(request):
    answers = request.payload["shard"]  # by replica, with None for one that is missing
    hits = sorted((hit for each in answers if each for hit in each["hits"]), reverse=True)
    indexes = [each and each["index"] for each in answers]
    return {"indexes": indexes, "hits": [text for _, text in hits[:5]]}


stagewire.Stage(merge, join=True, quorum=2, join_timeout=0.5).run()
