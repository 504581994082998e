{{- define "stagewire.name" -}}
{{- if contains "stagewire" .Release.Name }}{{ .Release.Name }}{{ else }}{{ .Release.Name }}-stagewire{{ end }}
{{- end }}

{{- define "stagewire.image" -}}
{{ .Values.image.repository }}:{{ kindIs "string" .Values.image.tag | ternary .Values.image.tag (int64 .Values.image.tag) }}
{{- end }}

{{- define "stagewire.selector" -}}
app.kubernetes.io/name: stagewire
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "stagewire.labels" -}}
{{ include "stagewire.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- with omit (.Values.commonLabels | default dict) "app.kubernetes.io/name" "app.kubernetes.io/instance" "app.kubernetes.io/version" "app.kubernetes.io/managed-by" }}
{{ toYaml . }}
{{- end }}
{{- end }}
