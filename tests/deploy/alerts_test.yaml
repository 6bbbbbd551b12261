# For `promtool test rules`. In each case the host `hit` must alert, and each `miss` must not.
rule_files: [../../deploy/prometheus/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'profd_incidents_total{instance="hit",kind="change"}', values: 0x20 1x30}
      - {series: 'profd_incidents_total{instance="miss-faster",kind="recovery"}', values: 0x20 1x30}
      - {series: 'profd_incidents_total{instance="miss-restarted",kind="change"}', values: 3x20 0x30}
    alert_rule_test:
      - alertname: ProfdJobSlowedDown
        eval_time: 22m
        exp_alerts:
          - exp_labels: {instance: hit, severity: warning}
            exp_annotations:
              summary: A job on hit has become lastingly slower.
              description: "`profctl history` names the job, the moment and the line."
      - {alertname: ProfdJobSlowedDown, eval_time: 40m}

  - interval: 1m
    input_series:
      - {series: 'profd_process_since_step_seconds{instance="hit",job_name="a",rank="0"}', values: 0+60x11}
      - {series: 'profd_process_step_seconds{instance="hit",job_name="a",rank="0"}', values: 1x11}
      - {series: 'profd_process_since_step_seconds{instance="hit",job_name="a",rank="1"}', values: 0+60x11}
      - {series: 'profd_process_step_seconds{instance="hit",job_name="a",rank="1"}', values: 1x11}
      - {series: 'profd_process_since_step_seconds{instance="miss-long-steps"}', values: 0+60x11}
      - {series: 'profd_process_step_seconds{instance="miss-long-steps"}', values: 70x11}
    alert_rule_test:
      - {alertname: ProfdJobStalled, eval_time: 10m}
      - alertname: ProfdJobStalled
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: hit, job_name: a, severity: critical}
            exp_annotations:
              summary: Job a on hit has stopped taking steps.
              description: "`profctl stacks` shows where it waits."

  - interval: 1m
    input_series:
      - {series: 'profd_process_up{instance="hit",job_name="a",rank="0"}', values: 1x10}
      - {series: 'profd_process_up{instance="hit",job_name="a",rank="1"}', values: 0x10}
      - {series: 'profd_process_up{instance="miss-brief"}', values: 1 0x9}
    alert_rule_test:
      - alertname: ProfdJobUnresponsive
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: hit, job_name: a, severity: critical}
            exp_annotations:
              summary: Job a on hit does not answer.
              description: It is stopped, or C code holds its GIL. `profctl stacks` looks from outside.

  - interval: 1m
    input_series:
      - {series: 'profd_deaths_total{instance="hit",cause="signal"}', values: 0x20 1x2}
      - {series: 'profd_deaths_total{instance="miss-long-ago",cause="signal"}', values: 0x5 1x17}
    alert_rule_test:
      - alertname: ProfdProcessDied
        eval_time: 22m
        exp_alerts:
          - exp_labels: {instance: hit, cause: signal, severity: critical}
            exp_annotations:
              summary: A process on hit has died (signal).
              description: "`profctl postmortem` shows how."

  - interval: 1m
    input_series:
      - {series: 'profd_process_data_wait_ratio{instance="hit",job_name="a"}', values: 0.31x30}
      - {series: 'profd_process_data_wait_ratio{instance="miss-less"}', values: 0.29x30}
      - {series: 'profd_process_data_wait_ratio{instance="miss-brief"}', values: 0 0.9x29}
    alert_rule_test:
      - alertname: ProfdJobWaitsForInput
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: hit, job_name: a, severity: warning}
            exp_annotations:
              summary: Job a on hit waits for its input.
              description: "`profctl trigger --workers` shows the loader's lines."

  - interval: 1m
    input_series:
      - {series: 'profd_process_device_ecc_errors_total{instance="hit",job_name="a"}', values: 1x1}
      - {series: 'profd_process_device_ecc_errors_total{instance="hit",job_name="b"}', values: 0x1}
      - {series: 'profd_process_device_xid{instance="hit",job_name="b"}', values: 79x1}
      - {series: 'profd_process_device_ecc_errors_total{instance="miss-healthy"}', values: 0x1}
      - {series: 'profd_process_device_xid{instance="miss-healthy"}', values: 0x1}
    alert_rule_test:
      - alertname: ProfdGpuErrors
        eval_time: 1m
        exp_alerts:
          - exp_labels: {instance: hit, job_name: a, severity: critical}
            exp_annotations:
              summary: A GPU of job a on hit has reported errors.
              description: "`profctl top` shows the Xid, or the uncorrected memory errors."
          - exp_labels: {instance: hit, job_name: b, severity: critical}
            exp_annotations:
              summary: A GPU of job b on hit has reported errors.
              description: "`profctl top` shows the Xid, or the uncorrected memory errors."

  - interval: 1m
    input_series:
      - {series: 'profd_process_device_clock_ratio{instance="hit",job_name="a"}', values: 0.89x10}
      - {series: 'profd_process_device_heat_throttled_ratio{instance="hit",job_name="a"}', values: 0.67x10}
      - {series: 'profd_process_device_clock_ratio{instance="miss-cool"}', values: 0.7x10}
      - {series: 'profd_process_device_heat_throttled_ratio{instance="miss-cool"}', values: 0.33x10}
      - {series: 'profd_process_device_clock_ratio{instance="miss-fast"}', values: 0.91x10}
      - {series: 'profd_process_device_heat_throttled_ratio{instance="miss-fast"}', values: 1x10}
    alert_rule_test:
      - {alertname: ProfdGpuTooHot, eval_time: 9m}
      - alertname: ProfdGpuTooHot
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: hit, job_name: a, severity: warning}
            exp_annotations:
              summary: Heat slows a GPU of job a on hit.
              description: Check the node's cooling.

  - interval: 1m
    input_series:
      - {series: 'up{instance="hit",job="gpu"}', values: 1 0x20}
      - {series: 'profd_build_info{instance="hit",job="gpu",version="1"}', values: 1 stale}
      - {series: 'up{instance="miss-another-exporter",job="gpu"}', values: 1 0x20}
      - {series: 'up{instance="miss-brief",job="gpu"}', values: 1x15 0x4}
      - {series: 'profd_build_info{instance="miss-brief",job="gpu",version="1"}', values: 1x15 stale}
    alert_rule_test:
      - alertname: ProfdDaemonDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: hit, job: gpu, severity: warning}
            exp_annotations:
              summary: The daemon on hit cannot be scraped.
              description: The other alerts cannot fire for its jobs. Run `profctl daemon status` there.
