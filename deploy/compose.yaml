# The demo, Prometheus and Grafana, on this machine's loopback only:
#   docker compose -f deploy/compose.yaml up --build
# The live page is at http://localhost:9100 and the dashboard at http://localhost:3000.
# `down --volumes` deletes the demo's frames.
name: hitfinder

services:
  hitfinder:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    # Half an hour of frames, so that a forgotten demo cannot fill the disk
    command: demo --frames 36000 --rate 20 --http 0.0.0.0:9100 --output /data/demo
    init: true
    stop_grace_period: 1m # to drain the queues and close the files
    ports: ["127.0.0.1:9100:9100"]
    volumes: ["frames:/data"]

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - metrics:/prometheus

  grafana:
    image: grafana/grafana:11.6.0
    depends_on: [prometheus]
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # There is no account, and so no password: everyone who reaches the port may only look.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_MIN_REFRESH_INTERVAL: 1s
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/hitfinder.json
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro

volumes:
  frames:
  metrics:
