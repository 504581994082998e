{{- if gt (int .Values.hostPorts.first) (int .Values.hostPorts.last) }}
{{- fail "hostPorts.first is above hostPorts.last" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "stagewire.name" . }}
  namespace: {{ .Release.Namespace }}
  annotations: {{- toYaml $.Values.commonAnnotations | nindent 4 }}
  labels: {{- include "stagewire.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicaCount }}
  selector:
    matchLabels: {{- include "stagewire.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "stagewire.selector" . | fromYaml) (.Values.podLabels | default dict) (include "stagewire.labels" . | fromYaml) | toYaml | nindent 8 }}
      annotations: {{- merge dict (.Values.podAnnotations | default dict) (.Values.commonAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "stagewire.name" . }}
      imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      affinity: {{- toYaml .Values.affinity | nindent 8 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "stagewire.selector" . | nindent 14 }}
      priorityClassName: {{ .Values.priorityClassName | default "" | quote }}
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      containers:
        - name: operator
          image: {{ include "stagewire.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python, -m, stagewire_operator.cluster]
          env:
            - name: STAGEWIRE_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: STAGEWIRE_POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: STAGEWIRE_NAMESPACE
              value: {{ .Release.Namespace | quote }}
            - name: STAGEWIRE_OPERATOR_LABELS
              value: {{ include "stagewire.selector" . | fromYaml | toJson | quote }}
            - name: STAGEWIRE_LEASE
              value: {{ include "stagewire.name" . }}
            - name: STAGEWIRE_WATCH_NAMESPACES
              value: {{ join " " .Values.watchNamespaces | quote }}
            - name: STAGEWIRE_HOST_PORTS
              value: "{{ .Values.hostPorts.first }}-{{ .Values.hostPorts.last }}"
            - name: STAGEWIRE_RESYNC_SECONDS
              value: {{ int .Values.resyncSeconds | quote }}
            - name: STAGEWIRE_AGENT_IMAGE
              value: {{ include "stagewire.image" . | quote }}
            - name: STAGEWIRE_AGENT_PULL_POLICY
              value: {{ .Values.image.pullPolicy }}
            - name: STAGEWIRE_AGENT_PULL_SECRETS
              value: "{{ range .Values.imagePullSecrets }}{{ .name }} {{ end }}"
            - name: STAGEWIRE_AGENT_SETTINGS
              value: {{ .Values.agent | default dict | toJson | replace "$" "$$" | quote }}
            - name: STAGEWIRE_LOG_LEVEL
              value: {{ .Values.logLevel }}
          ports:
            - {name: metrics, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{- toYaml .Values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
