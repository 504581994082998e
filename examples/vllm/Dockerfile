# vLLM and vLLM-Omni for a CPU, with a model and without Stagewire, where no registry's image can be pulled.
# Its context is the environment that dev/vllm_cpu.py makes, so BASE needs the same Python.
ARG BASE=docker.io/library/python:3.11-slim
FROM ${BASE}

# For Mooncake.
RUN dpkg --status libibverbs1 libcurl4 libnuma1 >/dev/null 2>&1 \
 || (apt-get update -qq && apt-get install -qq -y --no-install-recommends libibverbs1 libcurl4 libnuma1)
RUN python3 -m venv --without-pip /opt/vllm \
 && printf '#!/opt/vllm/bin/python\nfrom vllm.entrypoints.cli.main import main\nif __name__ == "__main__": main()\n' \
      >/opt/vllm/bin/vllm \
 && chmod +x /opt/vllm/bin/vllm
ENV PATH=/opt/vllm/bin:$PATH HOME=/tmp USER=vllm HF_HUB_CACHE=/opt/models HF_HUB_OFFLINE=1 \
    VLLM_TARGET_DEVICE=cpu VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 TORCHDYNAMO_DISABLE=1 \
    VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo
USER 65532:65532
ENTRYPOINT ["vllm", "serve"]

# Last, as each later step would go over these 2 GB again.
COPY hub /opt/models
COPY lib /opt/vllm/lib
