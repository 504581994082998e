"""Replica n indexes the nth paragraph of corpus.txt."""

import os
from pathlib import Path

from model import load_embedder

import stagewire

parts = Path("corpus.txt").read_text(encoding="utf-8").split("\n\n")
texts = parts[int(os.environ["STAGEWIRE_REPLICA"])].splitlines()
vectors = load_embedder()(texts)


def search(request):
    hits = sorted(zip((vectors @ request.payload).tolist(), texts, strict=True), reverse=True)
    return {"index": os.environ["INDEX"], "hits": hits[:5]}


stagewire.Stage(search).run()
