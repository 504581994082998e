# A stage's image is your own, plus `pip install` of Stagewire. Build it from the repository's root.
ARG BASE=docker.io/library/python:3.11-slim
FROM ${BASE}

ARG PIP_INDEX_URL PIP_EXTRA_INDEX_URL TORCH_INDEX_URL
ARG HF_HUB_DISABLE_XET HF_HUB_DOWNLOAD_TIMEOUT HF_HUB_ETAG_TIMEOUT
ENV PATH=/opt/stages/bin:$PATH PYTHONUNBUFFERED=1 HF_HOME=/opt/models

COPY examples/install_torch.py examples/requirements.txt /src/
RUN python3 -m venv /opt/stages && PIP_NO_CACHE_DIR=1 python /src/install_torch.py \
 && pip install --quiet --no-cache-dir -r /src/requirements.txt \
 && rm -rf /opt/stages/lib/*/site-packages/torch/include /opt/stages/lib/*/site-packages/torch/test

# The models are built in, so pods need no route out.
RUN hf download HuggingFaceTB/SmolLM2-135M-Instruct --quiet \
      config.json generation_config.json model.safetensors tokenizer.json tokenizer_config.json \
 && hf download openai/whisper-tiny --quiet \
      config.json generation_config.json model.safetensors preprocessor_config.json \
      tokenizer.json tokenizer_config.json \
 && for model in sentence-transformers/all-MiniLM-L6-v2 cross-encoder/ms-marco-MiniLM-L6-v2; do \
      hf download $model --quiet config.json model.safetensors tokenizer.json tokenizer_config.json \
      || exit; done \
 && chmod -R a+rX /opt/models
ENV HF_HUB_OFFLINE=1 USER=stage

COPY pyproject.toml README.md LICENSE /src/
COPY agent /src/agent
COPY operator /src/operator
RUN pip install --quiet --no-cache-dir /src

# Stages may share cores, where torch's idle threads would spin at each other's expense.
ENV OMP_WAIT_POLICY=PASSIVE
COPY examples /app
WORKDIR /app/chat
USER 65532:65532
