{{- if kindIs "bool" .Values.aggregatedRoles | ternary .Values.aggregatedRoles (empty .Values.watchNamespaces) }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "stagewire.name" . }}-view
  annotations: {{- toYaml .Values.commonAnnotations | nindent 4 }}
  labels: {{- include "stagewire.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [stagewire.dev]
    resources:
      [stagepipelines, stagepipelines/status, pipelinestages, pipelinestages/status, pipelinestages/scale]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "stagewire.name" . }}-edit
  annotations: {{- toYaml .Values.commonAnnotations | nindent 4 }}
  labels: {{- include "stagewire.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [stagewire.dev]
    resources: [stagepipelines]
    verbs: [create, update, patch, delete, deletecollection]
  - apiGroups: [stagewire.dev]
    resources: [pipelinestages, pipelinestages/scale]
    verbs: [update, patch]
{{- end }}
