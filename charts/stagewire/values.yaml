# One image holds the operator and the agent. `make images` builds it under this name; push it to
# a registry that your nodes can reach, and name it here.
image:
  repository: localhost/stagewire
  tag: dev
  pullPolicy: IfNotPresent
# Secrets for pulling it, as [{name: ...}]. Agents use them too, so each pipeline's namespace
# needs its own copy.
imagePullSecrets: []

# One leads and the others stand by. 0 pauses the operator; transfers go on without it.
replicaCount: 1

# The namespaces to serve, with a Role in each and no ClusterRole. Empty means all.
watchNamespaces: []

# Turn this off for all but one release of the chart in a cluster.
crds:
  install: true

# For pods with hostNetwork. Releases that share nodes need ranges apart.
hostPorts: {first: 20000, last: 29999}

# How often a settled pipeline is looked at unasked; 0 for never.
resyncSeconds: 60

# These need the Prometheus Operator's CRDs, or for the dashboard Grafana's sidecar.
monitoring:
  podMonitor: false
  alerts: false
  dashboard: false
  labels: {}  # by which your Prometheus selects them

logLevel: INFO
resources:
  requests: {cpu: 50m, memory: 128Mi}
  limits: {cpu: "2", memory: 512Mi}

# Defaults for every pipeline's agents, over those that follow from its templates and edges.
# They reach only new pods, and a pipeline's spec.agent comes first.
agent:
  resources: {}
  securityContext: {}

# Add pipelines to the cluster's view, edit and admin roles. Unset, it is on unless
# watchNamespaces is set.
aggregatedRoles: null
# With watchNamespaces, add a ClusterRole that lists nodes. Without it, offers may cross zones.
readNodes: false

# Neither names a user: the image has one, and a policy may give another.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# For all that the chart makes but the CRDs. A pipeline has spec.commonMetadata.
commonLabels: {}
commonAnnotations: {}
podLabels: {}
podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
