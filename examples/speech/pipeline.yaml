apiVersion: stagewire.dev/v1alpha1
kind: StagePipeline
metadata: {name: speech}
spec:
  stages:
    - name: front
      template:
        spec:
          containers:
            - &main
              name: main
              image: localhost/stagewire-examples:dev
              workingDir: /app/speech
              command: [python, front.py]
    - name: encoder
      template:
        spec:
          containers: [{<<: *main, command: [python, encoder.py]}]
    - name: decoder
      template:
        spec:
          containers: [{<<: *main, command: [python, decoder.py]}]
  edges:
    - {from: front, to: encoder, payloadSize: 2Mi, inFlight: 16}    # 30 s of audio
    - {from: encoder, to: decoder, payloadSize: 3Mi, inFlight: 16}  # its states
    - {from: decoder, to: front, payloadSize: 64Ki}
