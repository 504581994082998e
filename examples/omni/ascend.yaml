# Qwen3-Omni on Ascend NPUs, with payloads moving between their memories. See docs/vllm-omni.md.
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
      accelerator: {type: Ascend, count: 2}
      template: &template
        spec:
          containers:
            - name: vllm
              image: vllm-omni-npu:0.30.0  # yours, with openyuanrong-datasystem installed
              volumeMounts: [{name: models, mountPath: /root/.cache/huggingface}]
          volumes:  # it outlasts a restart; with a persistentVolumeClaim, also the pod
            - {name: models, emptyDir: {}}
    - name: talker
      accelerator: {type: Ascend}
      template: *template
    - name: code2wav
      accelerator: {type: Ascend}
      template: *template
  networkPolicy: true  # Yuanrong's ports are not authenticated
  edges:
    - {from: thinker, to: talker, engine: Yuanrong}
    - {from: talker, to: code2wav}  # its chunks are small, and need no engine
