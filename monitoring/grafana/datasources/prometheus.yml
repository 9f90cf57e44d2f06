apiVersion: 1
datasources:
  - { name: Prometheus, type: prometheus, url: "http://127.0.0.1:17090", isDefault: true }
