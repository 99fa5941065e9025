# A scripted agent, the sidecar and PostgreSQL. As written it is a dry run, and needs no Azure.
name: otel-eval-forwarder

x-image: &image
  build:
    context: ../..
    dockerfile: deploy/Dockerfile
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  agent:
    <<: *image # It has the OpenTelemetry SDK, which is all that the script needs.
    entrypoint: [python, /opt/agent.py]
    volumes: ["./agent.py:/opt/agent.py:ro"]
    environment:
      OTEL_EXPORTER_OTLP_ENDPOINT: http://forwarder:4317
      OTEL_SERVICE_NAME: sample-agent
    healthcheck:
      disable: true
    depends_on:
      forwarder:
        condition: service_healthy

  forwarder:
    <<: *image
    env_file:
      - trial.env
      - path: local.env # Your own settings and secrets. They win, and Git ignores the file.
        required: false
    environment:
      EVAL_FORWARDER_DATABASE_URL: postgresql://forwarder@postgres/forwarder
      PGPASSWORD: &password ${POSTGRES_PASSWORD:-trial}
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318", "127.0.0.1:4319:4319"]
    volumes: ["state:/var/lib/otel-eval-forwarder"]
    networks: [default, database]
    mem_limit: 640m
    stop_grace_period: 30s
    restart: unless-stopped
    depends_on:
      postgres:
        condition: service_healthy

  postgres:
    image: postgres:17-alpine
    environment:
      POSTGRES_USER: forwarder
      POSTGRES_PASSWORD: *password
    volumes: ["database:/var/lib/postgresql/data"]
    networks: [database]
    restart: unless-stopped
    healthcheck:
      # Over TCP: while it initialises, the server answers on its socket only.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=forwarder]
      interval: 5s
      retries: 12

networks:
  database:
    internal: true

volumes:
  state:
  database:
