from job import Job
from model import MAX_TOKENS, Encoded, load_text_encoder

import stagewire

tokenizer, encoder = load_text_encoder()


def encode(request: stagewire.Request[Job]):
    tokens = tokenizer(request.payload.prompt, return_tensors="pt")
    if (count := tokens.input_ids.shape[1]) > MAX_TOKENS:
        raise stagewire.RequestFailed("too long", details={"tokens": count, "limit": MAX_TOKENS})
    return Encoded(request.payload, encoder(**tokens).last_hidden_state)


stagewire.Stage(encode).run()
