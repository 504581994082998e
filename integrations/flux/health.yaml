# For a Flux Kustomization's spec. A pause or a canary counts as in progress.
healthCheckExprs:
  - apiVersion: stagewire.dev/v1alpha1
    kind: StagePipeline
    inProgress: >-
      !has(status.observedGeneration) || status.observedGeneration != metadata.generation
    failed: >-
      status.conditions.exists(c, c.type == 'Progressing' && c.reason in ['InvalidSpec', 'Refused'])
    current: >-
      status.conditions.exists(c, c.type == 'Progressing' && c.reason == 'Suspended')
      || (status.conditions.exists(c, c.type == 'Progressing' && c.reason == 'Settled')
      && status.conditions.exists(c, c.type == 'Ready' && c.status == 'True'))
