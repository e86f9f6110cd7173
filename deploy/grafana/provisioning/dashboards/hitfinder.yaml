apiVersion: 1
providers:
  - name: hitfinder
    type: file
    options:
      path: /etc/grafana/dashboards
