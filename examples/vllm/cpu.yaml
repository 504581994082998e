apiVersion: stagewire.dev/v1alpha1
kind: StagePipeline
metadata: {name: llm}
spec:
  vllm:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    args: [--max-model-len=2048, --dtype=float32, --enforce-eager, --kv-cache-memory-bytes=256M]
  stages:  # `make demo-vllm` builds this image; use any with vLLM 0.30 to 0.33
    - {name: prefill, template: &vllm {spec: {containers: [{name: vllm, image: "localhost/stagewire-vllm:dev"}]}}}
    - {name: decode, template: *vllm}
