"""Writes down each window as English text, a token at a time."""

import torch
from model import load_model, load_tokenizer

import stagewire

model, tokenizer = load_model(), load_tokenizer()
config = model.generation_config
START = tokenizer.convert_tokens_to_ids(
    ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
)


def tokens_of(states):
    fed, cache, banned = START, None, config.begin_suppress_tokens
    for _ in range(config.max_length - len(START)):
        output = model(
            encoder_outputs=(states,), decoder_input_ids=torch.tensor([fed]), cache=cache
        )
        scores = output.logits[0, -1]
        scores[[*config.suppress_tokens, *banned]] = -torch.inf
        fed, cache, banned = [int(scores.argmax())], output.cache, []
        if fed == [config.eos_token_id]:
            return
        yield fed[0]


def decode(request):
    for states in request.chunks:
        tokens, said = [], ""
        for token in tokens_of(states):
            tokens.append(token)
            text = tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\ufffd")
            yield text[len(said) :]
            said = text


stagewire.Stage(decode).run()
