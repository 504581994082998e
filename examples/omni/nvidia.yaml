# Qwen3-Omni on NVIDIA GPUs. Each stage sends to the next. See docs/vllm-omni.md.
apiVersion: stagewire.dev/v1alpha1
kind: StagePipeline
metadata:
  name: qwen-omni
spec:
  vllmOmni:
    model: Qwen/Qwen3-Omni-30B-A3B-Instruct
    baseConfig: qwen3_omni_moe.yaml
  stages:
    - name: thinker
      accelerator: {type: NVIDIA}
      template: &template
        spec:
          containers:
            - name: vllm
              image: vllm/vllm-omni:v0.30.0
              volumeMounts: [{name: models, mountPath: /root/.cache/huggingface}]
          volumes:  # it outlasts a restart; with a persistentVolumeClaim, also the pod
            - {name: models, emptyDir: {}}
    - name: talker
      replicas: 2
      accelerator: {type: NVIDIA}
      template: *template
    - name: code2wav
      accelerator: {type: NVIDIA}
      template: *template
