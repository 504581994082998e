"""Turns each window of audio into the states that the decoder attends to."""

from model import RATE, load_extractor, load_model

import stagewire

extractor, encoder = load_extractor(), load_model().model.encoder


def encode(request):
    for window in request.chunks:
        features = extractor(window, sampling_rate=RATE, return_tensors="pt").input_features
        yield encoder(features).last_hidden_state


stagewire.Stage(encode).run()
