{{- if .Values.triton.enabled }}
{{- if include "berth.onOneNode" . }}
{{- fail "Triton and the gateways run on different nodes, and cannot share a ReadWriteOnce volume. Set repository.accessMode=ReadWriteMany, or repository.source=image." }}
{{- end }}
{{- range $flag := list "backend" "device" "triton-url" }}
{{- if get $.Values.settings $flag }}
{{- fail (printf "with triton.enabled, leave out settings.%s." $flag) }}
{{- end }}
{{- end }}
{{- $triton := list . "triton" }}
{{- $name := printf "%s-triton" (include "berth.name" .) }}
{{- $baked := eq .Values.repository.source "image" }}
{{- $drain := get .Values.settings "drain-delay" | ceil | int }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "berth.labels" $triton | nindent 4 }}
spec:
  replicas: {{ .Values.triton.replicas }}
  selector:
    matchLabels: {{- include "berth.selector" $triton | nindent 6 }}
  # There is seldom a spare GPU, so an old replica makes room, unless it is the only one.
  strategy:
    {{- if gt (int .Values.triton.replicas) 1 }}
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
    {{- else }}
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
    {{- end }}
  # Time for the gateways to find a new replica before the next one goes.
  minReadySeconds: 30
  # Twenty minutes more, for an image of many gigabytes.
  progressDeadlineSeconds: {{ add .Values.triton.startupSeconds 1200 }}
  template:
    metadata:
      labels: {{- include "berth.selector" $triton | nindent 8 }}
    spec:
      {{- include "berth.pod" (list . .Values.triton) | nindent 6 }}
      {{- include "berth.spread" $triton | nindent 6 }}
      # After the pause, Triton gives its batches 30 seconds.
      terminationGracePeriodSeconds: {{ add $drain 40 }}
      {{- if $baked }}
      initContainers:
        - name: copy-repository
          {{- include "berth.container" . | nindent 10 }}
          command: [cp, -R, /models/., /copy]
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {cpu: 1, memory: 256Mi}
          volumeMounts: [{name: repository, mountPath: /copy}]
      {{- else if eq .Values.repository.source "export" }}
      initContainers: {{- include "berth.awaitExport" . | nindent 8 }}
      {{- end }}
      containers:
        - name: triton
          image: {{ quote .Values.triton.image }}
          {{- include "berth.confined" . | nindent 10 }}
          # Not through the image's entry point, which writes to the root.
          command: [tritonserver]
          args:
            - --model-repository={{ include "berth.repositoryPath" . }}
            # A pod that lacks a model stays up and is not ready, which halts a rollout.
            - --exit-on-error=false
            - --strict-readiness=true
            {{- range .Values.triton.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: HOME, value: /tmp}
            # For models whose config.pbtxt does not turn TF32 off.
            - {name: NVIDIA_TF32_OVERRIDE, value: "0"}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          startupProbe:
            httpGet: {port: http, path: /v2/health/live}
            timeoutSeconds: 5
            periodSeconds: 2
            failureThreshold: {{ div .Values.triton.startupSeconds 2 }}
          readinessProbe:
            httpGet: {port: http, path: /v2/health/ready}
            timeoutSeconds: 5
            periodSeconds: 5
          livenessProbe:
            httpGet: {port: http, path: /v2/health/live}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ quote $drain }}]}
          resources: {{ toJson .Values.triton.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $baked }}
            - {name: repository, mountPath: /models, readOnly: true}
            {{- end }}
            {{- include "berth.repositoryMount" . | nindent 12 }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if $baked }}
        - {name: repository, emptyDir: {}}
        {{- end }}
        {{- include "berth.repositoryVolume" . | nindent 8 }}
---
# Headless: each gateway resolves the name to every replica, and balances among them itself.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "berth.labels" $triton | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "berth.selector" $triton | nindent 4 }}
  ports:
    - {name: grpc, port: 8001, targetPort: grpc}
    - {name: metrics, port: 8002, targetPort: metrics}
{{- if .Values.triton.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "berth.labels" $triton | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "berth.selector" $triton | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: grpc}]
      from:
        - podSelector:
            matchLabels: {{- include "berth.selector" (list . "gateway") | nindent 14 }}
    - ports: [{port: metrics}]
{{- end }}
{{- end }}
