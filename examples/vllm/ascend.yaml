# Qwen3 8B on Ascend NPUs. This has never run: see docs/vllm.md.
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
      accelerator: {type: Ascend}
      template: &template
        spec:
          containers:
            - name: vllm
              image: quay.io/ascend/vllm-ascend:v0.30.0rc2
              command: [bash, -c]
              args:
                - |
                  source /usr/local/Ascend/ascend-toolkit/set_env.sh
                  exec vllm serve
    - name: decode
      accelerator: {type: Ascend}
      template: *template
