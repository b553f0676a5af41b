apiVersion: 1
providers:
  - name: Berth
    type: file
    options: {path: /etc/grafana/dashboards}
