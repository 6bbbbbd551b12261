# Alerts on the metrics of `profd --metrics`. List this file under `rule_files` in prometheus.yml.
# A job's ranks on one host raise one alert between them.
groups:
  - name: profd
    rules:
      # The counter starts again with the daemon, which `increase` allows for.
      - alert: ProfdJobSlowedDown
        expr: sum by (instance) (increase(profd_incidents_total{kind="change"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A job on {{ $labels.instance }} has become lastingly slower.
          description: "`profctl history` names the job, the moment and the line."

      # Raise the 600 s if an evaluation or a checkpoint takes longer.
      - alert: ProfdJobStalled
        expr: |
          max by (instance, job_name) (
            profd_process_since_step_seconds > 600 > 10 * profd_process_step_seconds
          )
        labels: {severity: critical}
        annotations:
          summary: Job {{ $labels.job_name }} on {{ $labels.instance }} has stopped taking steps.
          description: "`profctl stacks` shows where it waits."

      # Such a process has no other metrics, so the rule above cannot see it.
      - alert: ProfdJobUnresponsive
        expr: min by (instance, job_name) (profd_process_up) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Job {{ $labels.job_name }} on {{ $labels.instance }} does not answer.
          description: It is stopped, or C code holds its GIL. `profctl stacks` looks from outside.

      - alert: ProfdProcessDied
        expr: sum by (instance, cause) (increase(profd_deaths_total[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: A process on {{ $labels.instance }} has died ({{ $labels.cause }}).
          description: "`profctl postmortem` shows how."

      - alert: ProfdJobWaitsForInput
        expr: max by (instance, job_name) (profd_process_data_wait_ratio) > 0.3
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_name }} on {{ $labels.instance }} waits for its input.
          description: "`profctl trigger --workers` shows the loader's lines."

      - alert: ProfdGpuErrors
        expr: |
          count by (instance, job_name) (
            profd_process_device_ecc_errors_total > 0 or profd_process_device_xid > 0
          )
        labels: {severity: critical}
        annotations:
          summary: A GPU of job {{ $labels.job_name }} on {{ $labels.instance }} has reported errors.
          description: "`profctl top` shows the Xid, or the uncorrected memory errors."

      - alert: ProfdGpuTooHot
        expr: |
          min by (instance, job_name) (
            profd_process_device_clock_ratio < 0.9 and profd_process_device_heat_throttled_ratio > 0.5
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Heat slows a GPU of job {{ $labels.job_name }} on {{ $labels.instance }}.
          description: Check the node's cooling.

      # A target counts as a daemon if it was one in the last day, whatever its scrape job is called.
      - alert: ProfdDaemonDown
        expr: up == 0 and on (job, instance) last_over_time(profd_build_info[1d])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The daemon on {{ $labels.instance }} cannot be scraped.
          description: The other alerts cannot fire for its jobs. Run `profctl daemon status` there.
