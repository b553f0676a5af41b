# For `promtool test rules`. Each check lists every alert that fires at that moment.
rule_files: [../../deploy/helm/berth/files/alerts.yml]
evaluation_interval: 1m

tests:
  - name: a short outage, bad requests and a few faults wake nobody
    interval: 1m
    input_series:
      - {series: 'up{job="berth", instance="a"}', values: 1x10 0x2 1x30}
      - {series: 'berth_models_loaded{job="berth"}', values: 2x10 stale _x2 2x30}
      - {series: 'berth_models_failed{job="berth"}', values: 0x10 1x3 0x30}
      - {series: 'berth_queue_wait_seconds{job="berth"}', values: 0x10 25x2 0x30}
      - {series: 'process_start_time_seconds{job="berth"}', values: 1x12 700x30}
      - {series: 'berth_worker_deaths_total{job="berth"}', values: 0x10 1x5 2x30}
      - {series: 'berth_requests_total{job="berth", model="m", code="ok"}', values: 0+100x45}
      - {series: 'berth_requests_total{job="berth", model="m", code="invalid_request"}', values: 0+100x45}
      - {series: 'berth_requests_total{job="berth", model="m", code="model_failed"}', values: 0+1x45}
      - {series: 'berth_requests_total{job="berth", model="m", code="overloaded"}', values: 0x10 500x35}
      - {series: 'berth_truncated_inputs_total{job="berth", model="m"}', values: 0+5x45}
      - {series: 'up{job="other"}', values: 0x45}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[40m])', eval_time: 40m, exp_samples: []}

  - name: every server goes away
    interval: 1m
    input_series:
      - {series: 'berth_models_loaded{job="berth"}', values: 2x4 stale}
      - {series: 'up{job="berth", instance="a"}', values: 1x4 0x30}
    promql_expr_test:
      - expr: &firing count by (alertname, severity, model, label) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples: [{labels: '{alertname="BerthDown", severity="critical"}', value: 1}]
      - expr: *firing
        eval_time: 21m
        exp_samples:
          - {labels: '{alertname="BerthDown", severity="critical"}', value: 1}
          - {labels: '{alertname="BerthReplicaDown", severity="warning"}', value: 1}

  - name: no model loads, and a server keeps restarting
    interval: 1m
    input_series:
      - {series: 'berth_models_loaded{job="berth"}', values: 0x15}
      - {series: 'berth_models_failed{job="berth"}', values: 1x15}
      - {series: 'process_start_time_seconds{job="berth"}', values: 1x3 200x3 400x3 600x3}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="BerthHasNoModels", severity="critical"}', value: 1}
          - {labels: '{alertname="BerthModelNotLoaded", severity="warning"}', value: 1}
          - {labels: '{alertname="BerthRestarting", severity="warning"}', value: 1}

  - name: workers keep dying, and their server does not restart
    interval: 1m
    input_series:
      - {series: 'berth_models_loaded{job="berth"}', values: 2x60}
      - {series: 'process_start_time_seconds{job="berth", instance="a"}', values: 1x60}
      - {series: 'berth_worker_deaths_total{job="berth", instance="a"}', values: 0x3 1x3 2x3 3x48}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: [{labels: '{alertname="BerthWorkersDying", severity="warning"}', value: 1}]
      - {expr: *firing, eval_time: 55m, exp_samples: []}

  - name: a quiet model fails beside a busy one that cuts its inputs
    interval: 1m
    input_series:
      - {series: 'berth_models_loaded{job="berth"}', values: 2x40}
      - {series: 'berth_requests_total{job="berth", model="busy", code="ok"}', values: 0+1000x40}
      - {series: 'berth_truncated_inputs_total{job="berth", model="busy"}', values: 0+500x40}
      - {series: 'berth_requests_total{job="berth", model="quiet", code="ok"}', values: 0+15x40}
      - {series: 'berth_requests_total{job="berth", model="quiet", code="backend_away"}', values: 0+5x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="BerthFailingRequests", severity="critical", model="quiet"}', value: 1}
          - {labels: '{alertname="BerthTruncatingInputs", severity="info", model="busy"}', value: 1}
    alert_rule_test:
      - alertname: BerthFailingRequests
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: berth, model: quiet}
            exp_annotations:
              summary: 25% of requests to quiet fail.
              description: The dashboard shows their codes, and the log their causes.

  - name: a small canary fails, beside a sound one and a broken file of keys
    interval: 1m
    input_series:
      - {series: 'berth_models_loaded{job="berth"}', values: 4x15}
      - {series: 'berth_key_file_failed{job="berth"}', values: 0x2 1x13}
      - {series: 'berth_release{job="berth", model="m", version="1", role="live"}', values: 0.99x15}
      - {series: 'berth_release{job="berth", model="m", version="2", role="canary"}', values: 0.01x15}
      - {series: 'berth_release{job="berth", model="sound", version="2", role="canary"}', values: 0.5x15}
      - {series: 'berth_requests_total{job="berth", model="m", version="1", code="ok"}', values: 0+990x15}
      - {series: 'berth_requests_total{job="berth", model="m", version="2", code="model_failed"}', values: 0+10x15}
      - {series: 'berth_requests_total{job="berth", model="sound", version="2", code="ok"}', values: 0+10x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="BerthCanaryFailing", severity="warning", model="m"}', value: 1}
          - {labels: '{alertname="BerthKeyFileUnusable", severity="warning"}', value: 1}

  - name: a new version is compared with yesterday's, and only the worse one is reported
    interval: 5m
    input_series:
      - {series: 'berth_models_loaded{job="berth"}', values: 2x330}
      - {series: 'berth_confidence_count{job="berth", model="same", version="1"}', values: 0+100x300}
      - {series: 'berth_confidence_count{job="berth", model="same", version="2"}', values: _x300 0+100x30}
      - {series: 'berth_confidence_sum{job="berth", model="same", version="1"}', values: 0+95x300}
      - {series: 'berth_confidence_sum{job="berth", model="same", version="2"}', values: _x300 0+95x30}
      - {series: 'berth_predictions_total{job="berth", model="same", version="1", label="a"}', values: 0+100x300}
      - {series: 'berth_predictions_total{job="berth", model="same", version="2", label="a"}', values: _x300 0+100x30}
      - {series: 'berth_confidence_count{job="berth", model="worse", version="1"}', values: 0+100x300}
      - {series: 'berth_confidence_count{job="berth", model="worse", version="2"}', values: _x300 0+100x30}
      - {series: 'berth_confidence_sum{job="berth", model="worse", version="1"}', values: 0+95x300}
      - {series: 'berth_confidence_sum{job="berth", model="worse", version="2"}', values: _x300 0+60x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 27h
        exp_samples:
          - {labels: '{alertname="BerthConfidenceFell", severity="info", model="worse"}', value: 1}

  - name: overload
    interval: 1m
    input_series:
      - {series: 'berth_models_loaded{job="berth"}', values: 2x15}
      - {series: 'berth_queue_wait_seconds{job="berth"}', values: 29x15}
      - {series: 'berth_requests_total{job="berth", model="m", code="ok"}', values: 0+100x15}
      - {series: 'berth_requests_total{job="berth", model="m", code="overloaded"}', values: 0+100x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="BerthQueueIsLong", severity="warning"}', value: 1}
          - {labels: '{alertname="BerthRefusingRequests", severity="critical"}', value: 1}

  # After 25 hours, `busy` and `rare` both change. Only `busy` has the traffic to tell.
  - name: drift
    interval: 5m
    input_series:
      - {series: 'berth_models_loaded{job="berth"}', values: 2x330}
      - {series: 'berth_confidence_count{job="berth", model="busy"}', values: 0+100x330}
      - {series: 'berth_confidence_sum{job="berth", model="busy"}', values: 0+95x300 28560+60x29}
      - {series: 'berth_predictions_total{job="berth", model="busy", label="old"}', values: 0+100x300 30050+50x29}
      - {series: 'berth_predictions_total{job="berth", model="busy", label="new"}', values: _x301 50+50x29}
      - {series: 'berth_confidence_count{job="berth", model="rare"}', values: 0+10x330}
      - {series: 'berth_confidence_sum{job="berth", model="rare"}', values: 0+9x300 2705+5x29}
      - {series: 'berth_predictions_total{job="berth", model="rare", label="old"}', values: 0+10x300 3000x29}
      - {series: 'berth_predictions_total{job="berth", model="rare", label="new"}', values: 0x300 10+10x29}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[25h])', eval_time: 25h, exp_samples: []}
      - expr: *firing
        eval_time: 27h
        exp_samples:
          - {labels: '{alertname="BerthConfidenceFell", severity="info", model="busy"}', value: 1}
          - {labels: '{alertname="BerthLabelsShifted", severity="info", model="busy", label="new"}', value: 1}

  # After 25 hours: `more` goes from 5% to 30%, and `fewer` from 30% to none with a new version.
  # `busier` stays at 20% of five times the traffic, `slight` moves 5 points, and `rare` cannot tell.
  - name: the share of unsure results
    interval: 5m
    input_series:
      - {series: 'berth_models_loaded{job="berth"}', values: 5x330}
      - {series: 'berth_thresholded_results_total{job="berth", model="more"}', values: 0+100x330}
      - {series: 'berth_unsure_results_total{job="berth", model="more"}', values: 0+5x300 1530+30x29}
      - {series: 'berth_thresholded_results_total{job="berth", model="fewer", version="1"}', values: 0+100x300}
      - {series: 'berth_unsure_results_total{job="berth", model="fewer", version="1"}', values: 0+30x300}
      - {series: 'berth_thresholded_results_total{job="berth", model="fewer", version="2"}', values: _x300 0+100x30}
      - {series: 'berth_unsure_results_total{job="berth", model="fewer", version="2"}', values: _x300 0x30}
      - {series: 'berth_thresholded_results_total{job="berth", model="busier"}', values: 0+100x300 30500+500x29}
      - {series: 'berth_unsure_results_total{job="berth", model="busier"}', values: 0+20x300 6100+100x29}
      - {series: 'berth_thresholded_results_total{job="berth", model="slight"}', values: 0+100x330}
      - {series: 'berth_unsure_results_total{job="berth", model="slight"}', values: 0+5x300 1510+10x29}
      - {series: 'berth_thresholded_results_total{job="berth", model="rare"}', values: 0+10x330}
      - {series: 'berth_unsure_results_total{job="berth", model="rare"}', values: 0x300 9+9x29}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[25h])', eval_time: 25h, exp_samples: []}
      - expr: *firing
        eval_time: 27h
        exp_samples:
          - {labels: '{alertname="BerthUnsureShareMoved", severity="info", model="more"}', value: 1}
          - {labels: '{alertname="BerthUnsureShareMoved", severity="info", model="fewer"}', value: 1}
    alert_rule_test:
      - alertname: BerthUnsureShareMoved
        eval_time: 27h
        exp_alerts:
          - exp_labels: {severity: info, job: berth, model: more}
            exp_annotations:
              summary: The share of unsure results of more is 0.25 away from yesterday's.
              description: &unsure Its inputs, its version or its threshold have changed. Use --capture to see the inputs.
          - exp_labels: {severity: info, job: berth, model: fewer}
            exp_annotations:
              summary: The share of unsure results of fewer is 0.30 away from yesterday's.
              description: *unsure
