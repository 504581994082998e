from model import load_reranker

import stagewire

score = load_reranker()


def rerank(requests):
    pairs = [(r.metadata["query"], text) for r in requests for text in r.payload["hits"]]
    scores = dict(zip(pairs, score(*map(list, zip(*pairs, strict=True))), strict=True))
    for r in requests:
        r.payload["hits"].sort(key=lambda text: -scores[r.metadata["query"], text])
    return [r.payload for r in requests]


stagewire.Stage(rerank, batch_size=8).run()
