# A Collector in front of several forwarders. All spans and log records of a trace go to the same one.
# FORWARDER_HOST is a name that resolves to every replica, such as a headless Service.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 0.0.0.0:4317
        max_recv_msg_size_mib: 32 # As the forwarder takes. The default, 4, is too little for a batch of prompts.
      http:
        endpoint: 0.0.0.0:4318

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 800

exporters:
  load_balancing:
    routing_key: traceID # Left out, logs would be routed by service, away from their spans.
    resolver:
      dns:
        hostname: ${env:FORWARDER_HOST}
        port: "4317"
    # Queue and retry here and not for each replica, so that data for one that is gone is routed anew.
    timeout: 30s
    sending_queue:
      enabled: true
    retry_on_failure:
      enabled: true
      initial_interval: 1s
      max_interval: 10s
      max_elapsed_time: 5m
    protocol:
      otlp:
        tls:
          insecure: true
        timeout: 20s
        sending_queue:
          enabled: false
        retry_on_failure:
          enabled: false
  # Metrics have no trace ID. Any replica takes them, and passes them on if it has a relay.
  otlp_grpc/any:
    endpoint: dns:///${env:FORWARDER_HOST}:4317
    tls:
      insecure: true

extensions:
  health_check:
    endpoint: 0.0.0.0:13133

service:
  extensions: [health_check]
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [load_balancing]
    logs:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [load_balancing]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_grpc/any]
