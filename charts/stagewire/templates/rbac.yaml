apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "stagewire.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "stagewire.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "stagewire.name" . }}
  labels: {{- include "stagewire.labels" . | nindent 4 }}
rules:
  - apiGroups: [stagewire.dev]
    resources: [stagepipelines]
    verbs: [get, list, watch]
  - apiGroups: [stagewire.dev]
    resources: [pipelinestages]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [stagewire.dev]
    resources: [stagepipelines/status, pipelinestages/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, create, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch, create, patch, delete]
  # Each pipeline's own Secret, by name. RBAC cannot narrow this to generated names.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create]
  # It reads pods' warnings, which alone tell of a volume that will not mount.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "stagewire.name" . }}
  labels: {{- include "stagewire.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "stagewire.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "stagewire.name" . }}
    namespace: {{ .Release.Namespace }}
