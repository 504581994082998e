from model import load_embedder

import stagewire

embed = load_embedder()


def ask_shards(request: stagewire.Request[str]):
    request.metadata["query"] = request.payload
    return stagewire.To("shard", embed([request.payload])[0], all_replicas=True)


stagewire.Stage(ask_shards).run()
