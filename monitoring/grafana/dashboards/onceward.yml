apiVersion: 1
providers:
  - { name: Onceward, type: file, options: { path: /monitoring/grafana } }
