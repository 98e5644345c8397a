# A starting point: prometheus --config.file=deploy/prometheus.yml
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: torch_npu
    static_configs:
      - targets: ["127.0.0.1:9479"] # One for each node.
      - targets: ["127.0.0.1:9480"] # Its TORCH_NPU_LAUNCHER_METRICS_PORT.
