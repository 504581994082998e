apiVersion: stagewire.dev/v1alpha1
kind: StagePipeline
metadata: {name: images}
spec:
  stages:
    - name: front
      replicas: 2
      ports: [{name: http, port: 8000}]
      template:
        spec:
          containers:
            - name: main
              image: localhost/stagewire-examples:dev
              workingDir: /app/images
              command: [python, front.py]
              readinessProbe: {tcpSocket: {port: http}, periodSeconds: 2}
    - name: encode
      readyWhen: AskingForWork
      template:
        spec:
          containers:
            - name: main
              image: localhost/stagewire-examples:dev
              workingDir: /app/images
              command: [python, encode.py]
    - name: denoise
      readyWhen: AskingForWork
      template:
        spec:
          containers:
            - name: main
              image: localhost/stagewire-examples:dev
              workingDir: /app/images
              command: [python, denoise.py]
    - name: decode
      readyWhen: AskingForWork
      template:
        spec:
          containers:
            - name: main
              image: localhost/stagewire-examples:dev
              workingDir: /app/images
              command: [python, decode.py]
  edges:
    - {from: front, to: encode, payloadSize: 64Ki}
    - {from: encode, to: denoise, payloadSize: 64Ki}
    - {from: denoise, to: decode, payloadSize: 64Ki}
    - {from: decode, to: front, payloadSize: 1Mi}
