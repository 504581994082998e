{{- $name := include "stagewire.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  annotations: {{- toYaml $.Values.commonAnnotations | nindent 4 }}
  labels: {{- include "stagewire.labels" . | nindent 4 }}
{{- range .Values.watchNamespaces | default (list "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ empty . | ternary "ClusterRole" "Role" }}
metadata:
  name: {{ $name }}
  {{- with . }}
  namespace: {{ . | quote }}
  {{- end }}
  annotations: {{- toYaml $.Values.commonAnnotations | nindent 4 }}
  labels: {{- include "stagewire.labels" $ | nindent 4 }}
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
    verbs: [list, watch, create, patch, delete]
  # The agent's resources keep to these.
  - apiGroups: [""]
    resources: [limitranges]
    verbs: [list]
  # For whether it asks that pods get its token.
  - apiGroups: [""]
    resources: [serviceaccounts]
    resourceNames: [default]
    verbs: [list]
  - apiGroups: [scheduling.volcano.sh, scheduling.run.ai]
    resources: [podgroups]
    verbs: [list, create, patch, delete]
  # The readiness gate, for pods that wait for their program or for the rest of their replica.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch, create, patch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [controllerrevisions]
    verbs: [list, create, delete]
  # Each pipeline's own Secrets, by name. RBAC cannot narrow this to generated names.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create]
  # It reads pods' warnings, which alone tell of a volume that will not mount.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ empty . | ternary "ClusterRoleBinding" "RoleBinding" }}
metadata:
  name: {{ $name }}
  {{- with . }}
  namespace: {{ . | quote }}
  {{- end }}
  annotations: {{- toYaml $.Values.commonAnnotations | nindent 4 }}
  labels: {{- include "stagewire.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ empty . | ternary "ClusterRole" "Role" }}
  name: {{ $name }}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- if or .Values.readNodes (empty .Values.watchNamespaces) }}
---
# For their zones and racks.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-nodes
  annotations: {{- toYaml $.Values.commonAnnotations | nindent 4 }}
  labels: {{- include "stagewire.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-nodes
  annotations: {{- toYaml $.Values.commonAnnotations | nindent 4 }}
  labels: {{- include "stagewire.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $name }}-nodes
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-election
  namespace: {{ .Release.Namespace }}
  annotations: {{- toYaml $.Values.commonAnnotations | nindent 4 }}
  labels: {{- include "stagewire.labels" . | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name }}]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-election
  namespace: {{ .Release.Namespace }}
  annotations: {{- toYaml $.Values.commonAnnotations | nindent 4 }}
  labels: {{- include "stagewire.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name }}-election
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
