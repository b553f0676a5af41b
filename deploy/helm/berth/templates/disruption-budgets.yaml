{{- /* On one node a budget would block every drain: no replacement can start until all have left. */}}
{{- if and .Values.disruptionBudget.enabled (not (include "berth.onOneNode" .)) }}
{{- range .Values.triton.enabled | ternary (list "gateway" "triton") (list "gateway") }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "berth.name" $ }}-{{ . }}
  labels: {{- include "berth.labels" (list $ .) | nindent 4 }}
spec:
  maxUnavailable: {{ $.Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "berth.selector" (list $ .) | nindent 6 }}
{{- end }}
{{- end }}
