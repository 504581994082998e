# One image holds the operator and the agent. `make images` builds it under this name; push it to
# a registry that your nodes can reach, and name it here.
image:
  repository: localhost/stagewire
  tag: dev
  pullPolicy: IfNotPresent
# Secrets for pulling it, as [{name: ...}]. Agents use them too, so each pipeline's namespace
# needs its own copy.
imagePullSecrets: []

# 1, or 0 to pause the operator. Transfers go on without it.
replicaCount: 1

logLevel: INFO
resources:
  requests: {cpu: 50m, memory: 128Mi}
  limits: {memory: 512Mi}

podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
