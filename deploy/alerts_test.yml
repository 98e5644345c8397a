rule_files: [alerts.yml]
evaluation_interval: 15s

tests:
  - name: a fatal verdict on two nodes is one alert for the job and one for the culprit
    interval: 15s
    input_series:
      - series: torch_npu_incident{instance="a", run_id="r", kind="dead", fatal="true"}
        values: _ 1 1 stale
      - series: torch_npu_incident{instance="b", run_id="r", kind="dead", fatal="true"}
        values: _ 1 1 stale
      - series: torch_npu_rank_suspect{instance="a", run_id="r", rank="3", kind="dead"}
        values: _ 1 1 stale
      - series: torch_npu_rank_suspect{instance="b", run_id="r", rank="3", kind="dead"}
        values: _ 1 1 stale
    alert_rule_test:
      - { eval_time: 0s, alertname: TorchNpuJobFailed }
      - eval_time: 15s
        alertname: TorchNpuJobFailed
        exp_alerts:
          - exp_labels: { severity: critical, run_id: r, kind: dead }
            exp_annotations:
              summary: "The watchdog ended job r: dead"
              description: Run `torch-npu explain` on one of the job's nodes.
              runbook: docs/guides/troubleshooting.md#dead
      - eval_time: 15s
        alertname: TorchNpuRankSuspect
        exp_alerts:
          - exp_labels: { severity: warning, run_id: r, rank: "3", kind: dead }
            exp_annotations:
              summary: "Rank 3 of job r is suspect: dead"
              description: Run `torch-npu explain` on one of the job's nodes.
              runbook: docs/guides/troubleshooting.md#dead
      - { eval_time: 45s, alertname: TorchNpuJobFailed }
      - { eval_time: 45s, alertname: TorchNpuRankSuspect }

  - name: a straggler is reported only if it lasts, and as nothing worse
    interval: 15s
    input_series:
      - series: torch_npu_incident{run_id="r", kind="straggler", fatal="false"}
        values: 1x24
      - series: torch_npu_rank_suspect{run_id="r", rank="1", kind="straggler"}
        values: 1x24
    alert_rule_test:
      - { eval_time: 4m, alertname: TorchNpuStraggler }
      - { eval_time: 6m, alertname: TorchNpuRankSuspect }
      - { eval_time: 6m, alertname: TorchNpuJobFailed }
      - eval_time: 6m
        alertname: TorchNpuStraggler
        exp_alerts:
          - exp_labels: { severity: info, run_id: r, rank: "1" }
            exp_annotations:
              summary: Rank 1 of job r keeps the others waiting
              description: Compare its device, input and host load with those of the other ranks.
              runbook: docs/guides/troubleshooting.md#straggler

  - name: a rank that has finished, or is briefly silent, is not down
    interval: 15s
    input_series:
      - series: torch_npu_rank_up{run_id="r", rank="0"}
        values: 1 0 0 0 0
      - series: torch_npu_rank_finished{run_id="r", rank="0"}
        values: 0 1 1 1 1
      - series: torch_npu_rank_up{run_id="r", rank="1"}
        values: 1 0 0 0 0
      - series: torch_npu_rank_finished{run_id="r", rank="1"}
        values: 0x4
      - series: torch_npu_rank_up{run_id="r", rank="2"}
        values: 1 0 1 1 0
      - series: torch_npu_rank_finished{run_id="r", rank="2"}
        values: 0x4
    alert_rule_test:
      - { eval_time: 15s, alertname: TorchNpuRankDown }
      - eval_time: 1m
        alertname: TorchNpuRankDown
        exp_alerts:
          - exp_labels: { severity: critical, run_id: r, rank: "1" }
            exp_annotations:
              summary: Rank 1 of job r has no heartbeat
              description: Run `torch-npu status` on its node.
              runbook: docs/guides/troubleshooting.md#a-rank-is-down

  - name: a long wait is one alert for its group
    interval: 1m
    input_series:
      - series: torch_npu_collective_pending_seconds{run_id="r", rank="0", group="0"}
        values: 0+60x6
      - series: torch_npu_collective_pending_seconds{run_id="r", rank="1", group="0"}
        values: 0+60x6
      - series: torch_npu_collective_pending_seconds{run_id="r", rank="1", group="1"}
        values: 2x6
    alert_rule_test:
      - { eval_time: 4m, alertname: TorchNpuCollectiveStuck }
      - eval_time: 6m
        alertname: TorchNpuCollectiveStuck
        exp_alerts:
          - exp_labels: { severity: warning, run_id: r, group: "0" }
            exp_annotations:
              summary: Group 0 of job r has waited for over 5 minutes
              description: Run `torch-npu status` on one of the job's nodes.
              runbook: docs/guides/troubleshooting.md#a-collective-is-stuck
