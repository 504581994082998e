apiVersion: stagewire.dev/v1alpha1
kind: StagePipeline
metadata: {name: retrieval}
spec:
  stages:
    - name: front
      ports: [{name: http, port: 8000}]
      template:
        spec:
          containers:
            - name: main
              image: localhost/stagewire-examples:dev
              workingDir: /app/retrieval
              command: [python, front.py]
              readinessProbe: {tcpSocket: {port: http}, periodSeconds: 2}
    - name: embed
      readyWhen: AskingForWork
      template:
        spec:
          containers:
            - name: main
              image: localhost/stagewire-examples:dev
              workingDir: /app/retrieval
              command: [python, embed.py]
    - name: shard
      replicas: 3  # corpus.txt has a part for a fourth
      readyWhen: AskingForWork
      template:
        spec:
          containers:
            - name: main
              image: localhost/stagewire-examples:dev
              workingDir: /app/retrieval
              command: [python, shard.py]
              env: [{name: INDEX, value: v1}]
    - name: merge
      readyWhen: AskingForWork
      template:
        spec:
          containers:
            - name: main
              image: localhost/stagewire-examples:dev
              workingDir: /app/retrieval
              command: [python, merge.py]
    - name: rerank
      readyWhen: AskingForWork
      template:
        spec:
          containers:
            - name: main
              image: localhost/stagewire-examples:dev
              workingDir: /app/retrieval
              command: [python, rerank.py]
  edges:
    - {from: front, to: embed, payloadSize: 64Ki}
    - {from: embed, to: shard, payloadSize: 64Ki}
    - {from: shard, to: merge, payloadSize: 64Ki}
    - {from: merge, to: rerank, payloadSize: 64Ki}
    - {from: rerank, to: front, payloadSize: 64Ki}
