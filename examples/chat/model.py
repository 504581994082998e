"""The model that the stages share."""

from transformers import AutoModelForCausalLM, AutoTokenizer, logging

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_PROMPT_TOKENS = 2048
MAX_NEW_TOKENS = 64

logging.disable_progress_bar()


def load_tokenizer():
    return AutoTokenizer.from_pretrained(NAME)


def load_model():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype="float32").requires_grad_(False)
