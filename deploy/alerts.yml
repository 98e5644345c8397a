# Alert rules for torch_npu. Test them with `promtool test rules deploy/alerts_test.yml`.
#
# Every node reports a verdict, so the rules about verdicts merge the nodes into one alert.
# A runbook is a path in the repository. Put the address of your copy before it to get a link.
groups:
  - name: torch_npu
    rules:
      - alert: TorchNpuJobFailed
        expr: max by (run_id, kind) (torch_npu_incident{fatal="true"}) == 1
        labels:
          severity: critical
        annotations:
          summary: "The watchdog ended job {{ $labels.run_id }}: {{ $labels.kind }}"
          description: Run `torch-npu explain` on one of the job's nodes.
          runbook: "docs/guides/troubleshooting.md#{{ $labels.kind }}"

      - alert: TorchNpuRankSuspect
        expr: max by (run_id, rank, kind) (torch_npu_rank_suspect{kind!="straggler"}) == 1
        labels:
          severity: warning
        annotations:
          summary: "Rank {{ $labels.rank }} of job {{ $labels.run_id }} is suspect: {{ $labels.kind }}"
          description: Run `torch-npu explain` on one of the job's nodes.
          runbook: "docs/guides/troubleshooting.md#{{ $labels.kind }}"

      - alert: TorchNpuStraggler
        expr: max by (run_id, rank) (torch_npu_rank_suspect{kind="straggler"}) == 1
        for: 5m
        labels:
          severity: info
        annotations:
          summary: "Rank {{ $labels.rank }} of job {{ $labels.run_id }} keeps the others waiting"
          description: Compare its device, input and host load with those of the other ranks.
          runbook: docs/guides/troubleshooting.md#straggler

      # Ranks may finish at different times, and take a moment to start.
      - alert: TorchNpuRankDown
        expr: torch_npu_rank_up == 0 unless torch_npu_rank_finished == 1
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: "Rank {{ $labels.rank }} of job {{ $labels.run_id }} has no heartbeat"
          description: Run `torch-npu status` on its node.
          runbook: docs/guides/troubleshooting.md#a-rank-is-down

      - alert: TorchNpuCollectiveStuck
        expr: max by (run_id, group) (torch_npu_collective_pending_seconds) > 300
        labels:
          severity: warning
        annotations:
          summary: "Group {{ $labels.group }} of job {{ $labels.run_id }} has waited for over 5 minutes"
          description: Run `torch-npu status` on one of the job's nodes.
          runbook: docs/guides/troubleshooting.md#a-collective-is-stuck
