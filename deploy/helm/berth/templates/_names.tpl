{{/* Short enough for the longest suffix, that of the export Job. */}}
{{- define "berth.name" -}}
{{- $name := contains "berth" .Release.Name | ternary .Release.Name (printf "%s-berth" .Release.Name) -}}
{{- $name = regexMatch "^[a-z]" $name | ternary $name (printf "berth-%s" .Release.Name) | replace "." "-" -}}
{{- if gt (len $name) 45 -}}
{{- $name = printf "%s-%s" (trunc 38 $name) (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{- define "berth.releaseSelector" -}}
app.kubernetes.io/name: berth
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* These two take (list $ COMPONENT). */}}
{{- define "berth.selector" -}}
{{ include "berth.releaseSelector" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "berth.labels" -}}
{{- $ := first . -}}
{{ include "berth.selector" . }}
app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $.Release.Service }}
helm.sh/chart: {{ $.Chart.Name }}-{{ $.Chart.Version | replace "+" "_" }}
{{- end }}

{{/* A tag may come as a number, which JSON writes without an exponent. */}}
{{- define "berth.image" -}}
{{- with .Values.image -}}
{{- required "set image.repository to where you pushed Berth's image." .repository -}}
:{{ .tag | default $.Chart.AppVersion | toJson | trimAll `"` }}{{ with .digest }}@{{ . }}{{ end }}
{{- end -}}
{{- end }}
