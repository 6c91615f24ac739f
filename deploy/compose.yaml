# draftgate on ROCm, with Prometheus and Grafana. From the repository's root:
#   RENDER_GID=$(stat -c %g /dev/dri/renderD128) docker compose -f deploy/compose.yaml up --build
name: draftgate

services:
  draftgate:
    build: {context: .., dockerfile: docker/Dockerfile}
    command: [--config, /etc/draftgate/config.yaml]
    devices: [/dev/kfd, /dev/dri]
    group_add: ["${RENDER_GID:?set it to the output of stat -c %g /dev/dri/renderD128}"]
    shm_size: 16gb
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 45s    # the drain, then the engines' stop
    environment: [HF_TOKEN, DRAFTGATE_API_KEY, DRAFTGATE_ADMIN_KEY]
    ports: ["127.0.0.1:8000:8000"]
    volumes:
      - ./draftgate.yaml:/etc/draftgate/config.yaml:ro
      - cache:/cache
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./prometheus/rules.yaml:/etc/prometheus/rules.yaml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      # Read-only, with no login and no default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/draftgate.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/draftgate.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/draftgate.json:ro
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  cache:
  prometheus:
