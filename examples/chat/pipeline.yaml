apiVersion: stagewire.dev/v1alpha1
kind: StagePipeline
metadata: {name: chat}
spec:
  stages:
    - name: front
      ports: [{name: http, port: 8000}]
      template:
        spec:
          containers:
            - name: main
              image: localhost/stagewire-examples:dev
              command: [python, front.py]
              readinessProbe: {tcpSocket: {port: http}, periodSeconds: 2}
              lifecycle: {preStop: {sleep: {seconds: 3}}}  # until no node sends it new callers
    - name: prefill
      replicas: 2
      template:
        spec:
          containers:
            - {name: main, image: localhost/stagewire-examples:dev, command: [python, prefill.py]}
          affinity:  # only so that the demo's KV cache crosses nodes, where there are two
            podAffinity:
              preferredDuringSchedulingIgnoredDuringExecution:
                - &with-prefill
                  weight: 100
                  podAffinityTerm:
                    topologyKey: kubernetes.io/hostname
                    labelSelector: {matchLabels: {stagewire.dev/stage: prefill}}
    - name: decode
      template:
        spec:
          containers:
            - {name: main, image: localhost/stagewire-examples:dev, command: [python, decode.py]}
          affinity:
            podAntiAffinity:
              preferredDuringSchedulingIgnoredDuringExecution: [*with-prefill]
  edges:
    - {from: front, to: prefill, payloadSize: 64Ki}
    - {from: prefill, to: decode, payloadSize: 64Mi, inFlight: 2}  # 45 KiB of KV cache per token
    - {from: decode, to: front, payloadSize: 64Ki}
