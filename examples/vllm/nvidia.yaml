# Qwen3 8B on NVIDIA GPUs. See docs/vllm.md.
apiVersion: stagewire.dev/v1alpha1
kind: StagePipeline
metadata:
  name: qwen
spec:
  vllm:
    model: Qwen/Qwen3-8B
    args: [--max-model-len, "16384"]
  stages:
    - name: prefill
      accelerator: {type: NVIDIA}
      autoscale: {min: 1, max: 4, targetBacklog: 8}
      template: &template
        spec:
          containers:
            - name: vllm
              image: vllm/vllm-openai:v0.30.0
              envFrom:
                - secretRef: {name: vllm, optional: true}  # HF_TOKEN, VLLM_API_KEY
    - name: decode
      accelerator: {type: NVIDIA, count: 2}  # which gives --tensor-parallel-size 2
      template: *template
    - name: router  # declared only to have two
      replicas: 2
      template: {spec: {containers: [{name: router}]}}
