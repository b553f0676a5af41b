{{/* Flags, not variables: a misspelt one stops the new pod, where a variable would be ignored. */}}
{{- define "berth.serveArguments" -}}
- serve
- --repo={{ include "berth.repositoryPath" . }}
{{- if .Values.triton.enabled }}
- --backend=triton
- --triton-url={{ include "berth.name" . }}-triton:8001
{{- end }}
{{- if (.Values.apiKeyFile).secretName }}
- --api-key-file=/api-keys/keys
{{- end }}
{{- if .Values.tls.secretName }}
- --tls-cert-file=/tls/tls.crt
- --tls-key-file=/tls/tls.key
{{- end }}
{{- if .Values.tls.clientCaSecretName }}
{{- $_ := required "tls.clientCaSecretName needs tls.secretName." .Values.tls.secretName }}
- --tls-client-ca-file=/client-ca/ca.crt
{{- end }}
{{- if .Values.gateway.captureClaim }}
{{- /* Not the volume's root, which fsGroup opens to the group. */}}
- --capture=/capture/inputs
{{- end }}
{{- with include "berth.metricsPort" . }}
- --metrics-port={{ . }}
{{- end }}
{{- range $flag, $given := omit .Values.settings "metrics-port" }}
{{- if has $flag (list "repo" "host" "http-port" "grpc-port" "api-key" "api-key-file" "tls-cert-file" "tls-key-file" "tls-client-ca-file") }}
{{- fail (printf "leave out settings.%s: the chart sets it from repository, service, apiKey, apiKeyFile or tls." $flag) }}
{{- end }}
{{- range $value := kindIs "slice" $given | ternary $given (list $given) }}
{{- if kindIs "bool" $value }}
{{- if $value }}
- --{{ $flag }}
{{- end }}
{{- else if not (kindIs "invalid" $value) }}
{{- /* Printed plainly, 8388608 would be 8.388608e+06. */}}
- {{ printf "--%s=%s" $flag (kindIs "string" $value | ternary $value (toJson $value)) | quote }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* The port of /metrics without a key. It stays closed unless something will scrape it. */}}
{{- define "berth.metricsPort" -}}
{{- get .Values.settings "metrics-port" | default (ternary 8002 "" .Values.monitoring.serviceMonitor) -}}
{{- end }}

{{/* It takes (list $ PATH). The kubelet has no client certificate, so then it can only connect. */}}
{{- define "berth.probe" -}}
{{- $tls := (first .).Values.tls -}}
{{- if $tls.clientCaSecretName -}}
tcpSocket: {port: http}
{{- else -}}
httpGet: {port: http, path: {{ last . }}, scheme: {{ empty $tls.secretName | ternary "HTTP" "HTTPS" }}}
{{- end }}
timeoutSeconds: 5
{{- end }}

{{/* The drain; a request that is slow to arrive, to run and to be taken; then time to exit. */}}
{{- define "berth.graceSeconds" -}}
{{- with .Values.settings -}}
{{- addf (get . "drain-delay") (get . "request-timeout") (mulf 2 (get . "read-timeout")) 10 | ceil | int -}}
{{- end -}}
{{- end }}
