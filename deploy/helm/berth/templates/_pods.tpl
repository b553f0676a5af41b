{{/* What every pod has. It takes (list $ VALUES), the values being those that place the pod. */}}
{{- define "berth.pod" -}}
{{- $ := first . -}}
{{- $placement := last . -}}
# A Service named berth-http would set BERTH_HTTP_PORT to a URL.
enableServiceLinks: false
automountServiceAccountToken: false
securityContext: {{ toJson $.Values.podSecurityContext }}
{{- with $.Values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key := list "nodeSelector" "tolerations" "priorityClassName" "runtimeClassName" }}
{{- with get $placement $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- $affinity := deepCopy ($placement.affinity | default dict) }}
{{- if include "berth.onOneNode" $ }}
{{- /* The first pod matches its own term, and so may go anywhere. The rest follow it. */}}
{{- $release := dict "matchLabels" (include "berth.releaseSelector" $ | fromYaml) }}
{{- $term := dict "labelSelector" $release "topologyKey" "kubernetes.io/hostname" }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $terms := append (dig "podAffinity" $required list $affinity) $term }}
{{- $affinity = mergeOverwrite $affinity (dict "podAffinity" (dict $required $terms)) }}
{{- end }}
{{- with $affinity }}
affinity: {{ toJson . }}
{{- end }}
{{- end }}

{{/* Replicas go to different nodes and zones where they can. It takes (list $ COMPONENT). */}}
{{- define "berth.spread" -}}
topologySpreadConstraints:
  {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
  - topologyKey: {{ . }}
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "berth.selector" $ | nindent 8 }}
  {{- end }}
{{- end }}

{{- define "berth.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* A container of Berth's image. */}}
{{- define "berth.container" -}}
image: {{ include "berth.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{ include "berth.confined" . }}
{{- end }}

{{/* It takes (list VARIABLE REFERENCE), and gives nothing if no Secret is named. */}}
{{- define "berth.secretVariable" -}}
{{- if (last .).secretName -}}
- name: {{ first . }}
  valueFrom:
    secretKeyRef: {name: {{ quote (last .).secretName }}, key: {{ quote (last .).key }}}
{{- end -}}
{{- end }}
