# These expect the scrape job to be named berth. The chart puts in the release's own job and namespace.
# "critical" means that requests are failing now; the rest can wait for the morning.
groups:
  - name: berth
    rules:
      - alert: BerthDown
        expr: absent(berth_models_loaded{job="berth"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Berth server answers its scrape.
          description: Look at the servers' logs, and at the export if they are waiting for it.

      - alert: BerthHasNoModels
        expr: max by (namespace, job) (berth_models_loaded{job="berth"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Berth server has a model loaded.
          description: GET /v1/models gives each failure's cause.

      - alert: BerthFailingRequests
        expr: |
          sum by (namespace, job, model) (rate(berth_requests_total{job="berth", code=~"internal_error|model_failed|not_ready|backend_away|deadline_exceeded"}[5m]))
          / sum by (namespace, job, model) (rate(berth_requests_total{job="berth"}[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value | humanizePercentage }} of requests to {{ or $labels.model "models that are not loaded" }} fail.'
          description: The dashboard shows their codes, and the log their causes.

      - alert: BerthRefusingRequests
        expr: |
          sum by (namespace, job) (rate(berth_requests_total{job="berth", code="overloaded"}[5m]))
          / sum by (namespace, job) (rate(berth_requests_total{job="berth"}[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are refused for overload."
          description: Add replicas or cores, or export the busiest model in int8.

      - alert: BerthReplicaDown
        expr: up{job="berth"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer its scrape."
          description: Look at its log, and at whether it is being killed for memory.

      - alert: BerthRestarting
        expr: changes(process_start_time_seconds{job="berth"}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has restarted {{ $value }} times in 30 minutes."
          description: Look at its previous log, and at whether it is being killed for memory.

      # A server with --workers keeps its start time when it replaces one.
      - alert: BerthWorkersDying
        expr: increase(berth_worker_deaths_total{job="berth"}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} has replaced {{ $value | printf "%.0f" }} workers in 30 minutes.'
          description: The log says why each one died. Look at whether they are being killed for memory.

      - alert: BerthModelNotLoaded
        expr: max by (namespace, job) (berth_models_failed{job="berth"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A model version cannot be loaded.
          description: GET /v1/models gives the cause. An earlier version serves in its place, if there is one.

      # A small canary can fail every request, and leave its model under 5%.
      - alert: BerthCanaryFailing
        expr: |
          sum by (namespace, job, model, version) (rate(berth_requests_total{job="berth", code=~"internal_error|model_failed|not_ready|backend_away|deadline_exceeded"}[5m]))
          / sum by (namespace, job, model, version) (rate(berth_requests_total{job="berth"}[5m])) > 0.05
          and on (namespace, job, model, version) berth_release{job="berth", role="canary"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to the canary {{ $labels.model }}@{{ $labels.version }} fail."
          description: "To end it: berth rollback {{ $labels.model }}"

      - alert: BerthKeyFileUnusable
        expr: max by (namespace, job) (berth_key_file_failed{job="berth"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The file of API keys cannot be used, so the keys stay as they were and no new server starts.
          description: The log gives the cause.

      - alert: BerthQueueIsLong
        expr: avg by (namespace, job) (avg_over_time(berth_queue_wait_seconds{job="berth"}[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizeDuration }} of work is waiting for each core."
          description: Add replicas or cores before the wait reaches --max-queue-wait.

      - alert: BerthTruncatingInputs
        expr: |
          sum by (namespace, job, model) (rate(berth_truncated_inputs_total{job="berth"}[30m]))
          / sum by (namespace, job, model) (rate(berth_requests_total{job="berth", code="ok"}[30m])) > 0.2
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.model }} cuts {{ $value | humanize }} inputs short for each request."
          description: Clients can ask for the whole text to be read, with "overflow" set to "window".

  # Each compares the last hour with the same hour yesterday, if both saw 500 predictions.
  # They add up a model's versions, so that a new version is compared with the one before.
  - name: berth-drift
    interval: 2m
    rules:
      - alert: BerthConfidenceFell
        expr: |
          sum by (namespace, job, model) (increase(berth_confidence_sum{job="berth"}[1h] offset 1d))
          / (sum by (namespace, job, model) (increase(berth_confidence_count{job="berth"}[1h] offset 1d)) >= 500)
          - sum by (namespace, job, model) (increase(berth_confidence_sum{job="berth"}[1h]))
          / (sum by (namespace, job, model) (increase(berth_confidence_count{job="berth"}[1h])) >= 500)
          > 0.1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: The mean confidence of {{ $labels.model }} is {{ $value | printf "%.2f" }} below yesterday's.
          description: Its inputs or its version have changed. Check a sample of its answers.

      # Only a request or a stored default with a threshold can give an unsure result.
      - alert: BerthUnsureShareMoved
        expr: |
          abs(
            sum by (namespace, job, model) (increase(berth_unsure_results_total{job="berth"}[1h]))
            / (sum by (namespace, job, model) (increase(berth_thresholded_results_total{job="berth"}[1h])) >= 500)
            - sum by (namespace, job, model) (increase(berth_unsure_results_total{job="berth"}[1h] offset 1d))
            / (sum by (namespace, job, model) (increase(berth_thresholded_results_total{job="berth"}[1h] offset 1d)) >= 500)
          ) > 0.1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: The share of unsure results of {{ $labels.model }} is {{ $value | printf "%.2f" }} away from yesterday's.
          description: Its inputs, its version or its threshold have changed. Use --capture to see the inputs.

      # Shares add up to 1, so if any has fallen, another has risen. A new label rises from nothing.
      - alert: BerthLabelsShifted
        expr: |
          (
            sum by (namespace, job, model, label) (increase(berth_predictions_total{job="berth"}[1h]))
            / ignoring (label) group_left ()
            (sum by (namespace, job, model) (increase(berth_predictions_total{job="berth"}[1h])) >= 500)
          ) - (
            (
              sum by (namespace, job, model, label) (increase(berth_predictions_total{job="berth"}[1h] offset 1d))
              or 0 * sum by (namespace, job, model, label) (berth_predictions_total{job="berth"})
            )
            / ignoring (label) group_left ()
            (sum by (namespace, job, model) (increase(berth_predictions_total{job="berth"}[1h] offset 1d)) >= 500)
          ) > 0.25
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.label }} takes {{ $value | humanizePercentage }} more of the answers of {{ $labels.model }} than yesterday."
          description: Its inputs or its version have changed. Check a sample of its answers.
