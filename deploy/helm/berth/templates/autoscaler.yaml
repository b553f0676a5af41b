{{- with .Values.autoscaling }}
{{- if .enabled }}
{{- if not (or .cpuPercent .queueWaitSeconds) }}
{{- fail "autoscaling needs a target: set autoscaling.cpuPercent or autoscaling.queueWaitSeconds." }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "berth.name" $ }}
  labels: {{- include "berth.labels" (list $ "gateway") | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "berth.name" $ }}}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    {{- with .cpuPercent }}
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ . }}}
    {{- end }}
    {{- with .queueWaitSeconds }}
    - type: Pods
      pods:
        metric: {name: berth_queue_wait_seconds}
        target: {type: AverageValue, averageValue: {{ mulf . 1000 | ceil | int }}m}
    {{- end }}
{{- end }}
{{- end }}
