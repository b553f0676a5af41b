{{/* JSON's strings, numbers and lists are TOML too, and toToml would write 128 as 128.0. */}}
{{- define "berth.plan" -}}
{{- range .Values.export.models }}
[[models]]
{{- range $key, $value := . }}
{{ $key }} = {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* A Job cannot be changed, so its name changes with whatever it is made from. */}}
{{- define "berth.exportName" -}}
{{- $content := print (include "berth.plan" .) (include "berth.exportPod" (list . "")) -}}
{{ include "berth.name" . }}-export-{{ sha256sum $content | trunc 10 }}
{{- end }}

{{/* It takes (list $ NAME), the name being that of the Job and of its plan. */}}
{{- define "berth.exportPod" -}}
{{- $ := first . -}}
metadata:
  labels: {{- include "berth.selector" (list $ "export") | nindent 4 }}
spec:
  {{- include "berth.pod" (list $ $.Values.gateway) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: export
      {{- include "berth.container" $ | nindent 6 }}
      command:
        - sh
        - -c
        # The trap passes SIGTERM on, so that an evicted export clears what it has staged.
        - |
          trap 'kill $!; wait; exit 143' TERM
          berth export --plan=/plan/models.toml &
          wait $! && touch /volume/{{ last . }}.done
      env:
        - {name: BERTH_REPO, value: {{ include "berth.repositoryPath" $ }}}
        {{- include "berth.secretVariable" (list "HF_TOKEN" $.Values.export.hubToken) | nindent 8 }}
        {{- range $.Values.export.env }}
        - {{ toJson . }}
        {{- end }}
      resources: {{ toJson $.Values.export.resources }}
      volumeMounts:
        - {name: repository, mountPath: /volume}
        - {name: plan, mountPath: /plan, readOnly: true}
        - {name: cache, mountPath: /cache}
  volumes:
    {{- include "berth.repositoryVolume" $ | nindent 4 }}
    - {name: plan, configMap: {name: {{ last . | quote }}}}
    - {name: cache, emptyDir: {}}
{{- end }}
