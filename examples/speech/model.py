"""The model that the stages share, and the audio that it takes."""

import wave

import numpy as np
from transformers import (
    AutoFeatureExtractor,
    AutoTokenizer,
    WhisperForConditionalGeneration,
    logging,
)

NAME = "openai/whisper-tiny"
RATE, WINDOW_SECONDS = 16_000, 30

logging.disable_progress_bar()


def load_extractor():
    return AutoFeatureExtractor.from_pretrained(NAME)


def load_tokenizer():
    return AutoTokenizer.from_pretrained(NAME, clean_up_tokenization_spaces=False)


def load_model():
    return WhisperForConditionalGeneration.from_pretrained(NAME).requires_grad_(False)


def read_windows(file):
    """A WAV file of 16-bit samples, as windows of mono audio at the model's rate."""
    with wave.open(file) as audio:
        if audio.getsampwidth() != 2:
            raise wave.Error("its samples are not 16-bit")
        rate, channels = audio.getframerate(), audio.getnchannels()
        while frames := audio.readframes(rate * WINDOW_SECONDS):
            mono = np.frombuffer(frames, "<i2").reshape(-1, channels).mean(axis=1) / 32768
            times = np.arange(len(mono) * RATE // rate) * rate / RATE
            yield np.interp(times, np.arange(len(mono)), mono).astype(np.float32)
