# In place of a vLLM-Omni image: its package with no vLLM, Mooncake, and no Stagewire.
# It starts from the examples' image only because that has torch.
FROM localhost/stagewire-examples:dev

ARG PIP_INDEX_URL PIP_EXTRA_INDEX_URL
USER 0
RUN dpkg --status libibverbs1 libcurl4 libnuma1 >/dev/null 2>&1 \
 || (apt-get update -qq && apt-get install -qq -y --no-install-recommends libibverbs1 libcurl4 libnuma1)
RUN pip uninstall --quiet --yes stagewire \
 && pip install --quiet --no-cache-dir omegaconf pillow \
 && pip install --quiet --no-cache-dir --no-deps \
      vllm-omni==0.30.0 mooncake-transfer-engine-non-cuda==0.3.13

COPY tests/omni /opt/engine/tests/omni
# An image's own path must survive the plug-in's.
ENV PYTHONPATH=/opt/engine
WORKDIR /
USER 65532:65532
