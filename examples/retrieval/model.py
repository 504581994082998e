"""Real small models for embedding and reranking."""

import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

torch.set_grad_enabled(False)


def _load(kind, name):
    tokenizer, model = AutoTokenizer.from_pretrained(name), kind.from_pretrained(name)
    return lambda *texts: tokenizer(
        *texts, padding=True, truncation=True, return_tensors="pt"
    ), model


def load_embedder():
    tokenize, model = _load(AutoModel, "sentence-transformers/all-MiniLM-L6-v2")

    def embed(texts):
        tokens = tokenize(texts)
        summed = (model(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1)
        return torch.nn.functional.normalize(summed).numpy()

    return embed


def load_reranker():
    tokenize, model = _load(
        AutoModelForSequenceClassification, "cross-encoder/ms-marco-MiniLM-L6-v2"
    )
    return lambda queries, texts: model(**tokenize(queries, texts)).logits[:, 0].tolist()
