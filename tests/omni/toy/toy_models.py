"""Stage 0 is a real Llama. The last turns each token that it is sent into samples of that value."""

import os
import time
from pathlib import Path

import torch
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm_omni.data_entry_keys import CodesStruct, OmniPayloadStruct
from vllm_omni.model_executor.models.output_templates import OmniOutput

TOKENS_IN_CHUNK, SAMPLES_FOR_TOKEN = 4, 240


class ToyTalker(LlamaForCausalLM):
    have_multimodal_outputs = True

    def forward(self, input_ids, positions, intermediate_tensors=None, inputs_embeds=None, **_):
        hidden = super().forward(input_ids, positions, intermediate_tensors, inputs_embeds)
        return OmniOutput(text_hidden_states=hidden, multimodal_outputs={})

    def compute_logits(self, hidden_states, sampling_metadata=None):
        return super().compute_logits(getattr(hidden_states, "text_hidden_states", hidden_states))


def next_chunk(transfer_manager, multimodal_output, request, is_finished=False):
    sent = transfer_manager.code_prompt_token_ids[request.external_req_id]
    new = list(getattr(request, "heard", request.output_token_ids))[len(sent) :]
    if not new or (len(new) < TOKENS_IN_CHUNK and not is_finished):
        return None
    sent.extend(new)
    return OmniPayloadStruct(codes=CodesStruct(audio=torch.tensor(new)))


def note_heard_tokens(adapter_class):
    """A middle stage passes on the tokens that it is sent, in place of its own."""
    commit = adapter_class._commit_received_chunk

    def note_and_commit(adapter, request, result, **keywords):
        heard = vars(request).setdefault("heard", [])
        heard += result[0].get("codes", {}).get("audio", torch.empty(0)).tolist()
        return commit(adapter, request, result, **keywords)

    adapter_class._commit_received_chunk = note_and_commit


class ToyVocoder(torch.nn.Module):
    have_multimodal_outputs = requires_raw_input_tokens = True
    has_preprocess = has_postprocess = False

    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()

    def embed_input_ids(self, input_ids, **_):
        return torch.zeros(len(input_ids), 1)

    def compute_logits(self, hidden_states, sampling_metadata=None):
        return None

    def load_weights(self, weights):
        return set()

    def forward(self, input_ids=None, positions=None, seq_token_counts=None, **_):
        # A test holds up a chunk with a file that is named for its length.
        while Path(os.environ.get("TOY_HOLDS", "/none"), str(sum(seq_token_counts or ()))).exists():
            time.sleep(0.1)
        parts = input_ids.split(list(seq_token_counts)) if seq_token_counts else [input_ids]
        audio = [(part / 65536).repeat_interleave(SAMPLES_FOR_TOKEN) for part in parts]
        return OmniOutput(None, {"model_outputs": audio, "sr": [torch.tensor(24000)] * len(parts)})
