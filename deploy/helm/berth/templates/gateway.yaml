{{- $gateway := list . "gateway" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "berth.name" . }}
  labels: {{- include "berth.labels" $gateway | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.gateway.replicas }}
  {{- end }}
  selector:
    matchLabels: {{- include "berth.selector" $gateway | nindent 6 }}
  strategy:
    rollingUpdate: {{ toJson .Values.gateway.rollingUpdate }}
  # Ten minutes more, for the image and the export.
  progressDeadlineSeconds: {{ add .Values.gateway.startupSeconds 600 }}
  template:
    metadata:
      labels: {{ merge (include "berth.labels" $gateway | fromYaml) .Values.gateway.podLabels | toJson }}
      annotations: {{ toJson .Values.gateway.podAnnotations }}
    spec:
      {{- include "berth.pod" (list . .Values.gateway) | nindent 6 }}
      {{- include "berth.spread" $gateway | nindent 6 }}
      terminationGracePeriodSeconds: {{ include "berth.graceSeconds" . }}
      {{- if eq .Values.repository.source "export" }}
      initContainers: {{- include "berth.awaitExport" . | nindent 8 }}
      {{- end }}
      containers:
        - name: gateway
          {{- include "berth.container" . | nindent 10 }}
          args: {{- include "berth.serveArguments" . | nindent 12 }}
          env:
            {{- include "berth.secretVariable" (list "BERTH_API_KEY" .Values.apiKey) | nindent 12 }}
            {{- range .Values.gateway.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            {{- with include "berth.metricsPort" . }}
            - {name: gateway-metrics, containerPort: {{ . }}}
            {{- end }}
          # A runtime may stall the server while it loads a model, so liveness waits for the models.
          # Waiting for Triton is no cause for a restart.
          {{- $remote := or .Values.triton.enabled (eq (get .Values.settings "backend" | toString) "triton") }}
          startupProbe:
            {{- include "berth.probe" (list . ($remote | ternary "/health/live" "/health/ready")) | nindent 12 }}
            periodSeconds: 2
            failureThreshold: {{ div .Values.gateway.startupSeconds 2 }}
          readinessProbe:
            {{- include "berth.probe" (list . "/health/ready") | nindent 12 }}
            periodSeconds: 5
            failureThreshold: 2
          livenessProbe:
            {{- include "berth.probe" (list . "/health/live") | nindent 12 }}
            periodSeconds: 10
            failureThreshold: 6
          resources: {{ toJson .Values.gateway.resources }}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            {{- if .Values.gateway.captureClaim }}
            - {name: capture, mountPath: /capture}
            {{- end }}
            {{- include "berth.repositoryMount" . | nindent 12 }}
            {{- if (.Values.apiKeyFile).secretName }}
            # With a subPath, the kubelet would never update it.
            - {name: api-keys, mountPath: /api-keys, readOnly: true}
            {{- end }}
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- if .Values.tls.clientCaSecretName }}
            - {name: client-ca, mountPath: /client-ca, readOnly: true}
            {{- end }}
      volumes:
        {{- with .Values.gateway.cacheClaim }}
        - {name: cache, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- else }}
        - {name: cache, emptyDir: {}}
        {{- end }}
        {{- with .Values.gateway.captureClaim }}
        - {name: capture, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- end }}
        {{- include "berth.repositoryVolume" . | nindent 8 }}
        {{- with (.Values.apiKeyFile).secretName }}
        - name: api-keys
          secret:
            secretName: {{ quote . }}
            items: [{key: {{ $.Values.apiKeyFile.key | default "api-keys" | quote }}, path: keys}]
        {{- end }}
        {{- with .Values.tls.secretName }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with .Values.tls.clientCaSecretName }}
        - {name: client-ca, secret: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "berth.name" . }}
  labels: {{- include "berth.labels" $gateway | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "berth.selector" $gateway | nindent 4 }}
  {{- $plain := empty .Values.tls.secretName }}
  ports:
    - name: http
      port: {{ .Values.service.httpPort }}
      targetPort: http
      appProtocol: {{ $plain | ternary "http" "https" }}
    - name: grpc
      port: {{ .Values.service.grpcPort }}
      targetPort: grpc
      appProtocol: {{ $plain | ternary "kubernetes.io/h2c" "https" }}
