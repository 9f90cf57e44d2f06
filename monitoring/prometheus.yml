# Scrapes an example that was started with `--listen 127.0.0.1:17464`.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: onceward
    static_configs:
      - targets: ["127.0.0.1:17464"]
