{{/* How pods come by the repository, for each `repository.source`. */}}

{{- define "berth.onOneNode" -}}
{{- with .Values.repository -}}
{{- if and (ne .source "image") (eq .accessMode "ReadWriteOnce") }}true{{ end -}}
{{- end -}}
{{- end }}

{{/* An exported one lies a level down, since Triton would take lost+found for a model. */}}
{{- define "berth.repositoryPath" -}}
{{- eq .Values.repository.source "export" | ternary "/volume/models" "/models" -}}
{{- end }}

{{- define "berth.repositoryVolume" -}}
{{- if eq .Values.repository.source "export" -}}
- name: repository
  persistentVolumeClaim: {claimName: {{ include "berth.name" . }}}
{{- else if eq .Values.repository.source "volume" -}}
{{- $claim := required "repository.source=volume needs repository.existingClaim." .Values.repository.existingClaim -}}
- name: repository
  persistentVolumeClaim: {claimName: {{ quote $claim }}, readOnly: true}
{{- end -}}
{{- end }}

{{- define "berth.repositoryMount" -}}
{{- if eq .Values.repository.source "export" -}}
- {name: repository, mountPath: /volume, readOnly: true}
{{- else if eq .Values.repository.source "volume" -}}
- name: repository
  mountPath: /models
  readOnly: true
  {{- with .Values.repository.subPath }}
  subPath: {{ quote . }}
  {{- end }}
{{- end -}}
{{- end }}

{{/* A server that started sooner would exit, or be ready with only some of the models. */}}
{{- define "berth.awaitExport" -}}
{{- $job := include "berth.exportName" . -}}
- name: await-export
  {{- include "berth.container" . | nindent 2 }}
  command:
    - sh
    - -c
    # As process 1, a shell ignores SIGTERM unless it has a trap.
    - |
      trap 'exit 143' TERM
      echo "Waiting for the export. See: kubectl logs job/{{ $job }}"
      until [ -e /volume/{{ $job }}.done ]; do sleep 1; done
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {cpu: 100m, memory: 32Mi}
  volumeMounts: {{- include "berth.repositoryMount" . | nindent 4 }}
{{- end }}
