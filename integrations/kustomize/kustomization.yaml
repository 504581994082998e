# Teaches kustomize the StagePipeline. Copy this folder, and list it under `components`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configurations: [references.yaml]
openapi: {path: openapi.json}
