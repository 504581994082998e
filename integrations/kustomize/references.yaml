# Generated from operator/stagewire_operator/api by `make generate`. Do not edit.
nameReference:
- kind: ConfigMap
  fieldSpecs:
  - kind: StagePipeline
    path: spec/stages/template/spec/volumes/configMap/name
  - kind: StagePipeline
    path: spec/stages/template/spec/volumes/projected/sources/configMap/name
  - kind: StagePipeline
    path: spec/stages/template/spec/containers/env/valueFrom/configMapKeyRef/name
  - kind: StagePipeline
    path: spec/stages/template/spec/containers/envFrom/configMapRef/name
  - kind: StagePipeline
    path: spec/stages/template/spec/initContainers/env/valueFrom/configMapKeyRef/name
  - kind: StagePipeline
    path: spec/stages/template/spec/initContainers/envFrom/configMapRef/name
- kind: Secret
  fieldSpecs:
  - kind: StagePipeline
    path: spec/stages/template/spec/volumes/secret/secretName
  - kind: StagePipeline
    path: spec/stages/template/spec/volumes/projected/sources/secret/name
  - kind: StagePipeline
    path: spec/stages/template/spec/imagePullSecrets/name
  - kind: StagePipeline
    path: spec/stages/template/spec/containers/env/valueFrom/secretKeyRef/name
  - kind: StagePipeline
    path: spec/stages/template/spec/containers/envFrom/secretRef/name
  - kind: StagePipeline
    path: spec/stages/template/spec/initContainers/env/valueFrom/secretKeyRef/name
  - kind: StagePipeline
    path: spec/stages/template/spec/initContainers/envFrom/secretRef/name
- kind: ServiceAccount
  fieldSpecs:
  - kind: StagePipeline
    path: spec/stages/template/spec/serviceAccountName
- kind: PersistentVolumeClaim
  fieldSpecs:
  - kind: StagePipeline
    path: spec/stages/template/spec/volumes/persistentVolumeClaim/claimName
- kind: PriorityClass
  fieldSpecs:
  - kind: StagePipeline
    path: spec/stages/template/spec/priorityClassName
images:
- kind: StagePipeline
  path: spec/agent/image
