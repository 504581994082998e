# Generated from operator/stagewire_operator/api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: pipelinestages.stagewire.dev
spec:
  group: stagewire.dev
  scope: Namespaced
  names:
    kind: PipelineStage
    plural: pipelinestages
    singular: pipelinestage
    shortNames:
    - pst
    categories:
    - stagewire
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Desired
      type: integer
      jsonPath: .spec.replicas
    - name: Ready
      type: integer
      jsonPath: .status.readyReplicas
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: One stage of a StagePipeline, made by the operator. It owns the stage's pods, and
          is the target of `kubectl scale`.
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: What is wanted.
            type: object
            properties:
              replicas:
                description: How many replicas run this stage. Set it with `kubectl scale`.
                type: integer
                minimum: 0
                maximum: 1000
                default: 1
          status:
            description: What the operator last saw.
            type: object
            properties:
              replicas:
                description: How many replicas there are, not counting those that are stopping.
                type: integer
              readyReplicas:
                description: How many of them are ready.
                type: integer
              selector:
                description: Selects the first pod of each replica, for autoscalers.
                type: string
            required:
            - replicas
            - readyReplicas
            - selector
