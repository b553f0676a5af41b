{{- if eq .Values.repository.source "export" }}
{{- if eq .Values.repository.accessMode "ReadOnlyMany" }}
{{- fail "the export Job cannot write to a ReadOnlyMany volume. Change repository.accessMode." }}
{{- end }}
{{- if .Values.repository.existingClaim }}
{{- fail "repository.existingClaim needs repository.source=volume." }}
{{- end }}
{{- $name := include "berth.exportName" . }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "berth.name" . }}
  labels: {{- include "berth.labels" (list . "export") | nindent 4 }}
  annotations:
    # It holds the earlier versions, and the numbers that they have used.
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ .Values.repository.accessMode }}]
  {{- with .Values.repository.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.repository.size }}}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "berth.labels" (list . "export") | nindent 4 }}
data:
  models.toml: {{ include "berth.plan" . | toJson }}
---
# Not a hook: one before the install has no volume yet, and one after it waits for the gateways.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  labels: {{- include "berth.labels" (list . "export") | nindent 4 }}
spec:
  template: {{- include "berth.exportPod" (list . $name) | nindent 4 }}
{{- end }}
