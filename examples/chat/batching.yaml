apiVersion: stagewire.dev/v1alpha1
kind: StagePipeline
metadata: {name: batching}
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
    - name: model
      readyWhen: AskingForWork
      template:
        spec:
          containers:
            - {name: main, image: localhost/stagewire-examples:dev, command: [python, batching.py]}
  edges:
    - {from: front, to: model, payloadSize: 64Ki}
    - {from: model, to: front, payloadSize: 64Ki}
