# A Collector beside one forwarder. Your back end gets everything, and the forwarder a copy of the traces
# and logs. The Collector has ports 4317 and 4318 here, so start the forwarder with
#   EVAL_FORWARDER_GRPC_ADDRESS=127.0.0.1:14317 EVAL_FORWARDER_HTTP_ADDRESS=127.0.0.1:14318
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 127.0.0.1:4317
        max_recv_msg_size_mib: 32 # As the forwarder takes. The default, 4, is too little for a batch of prompts.
      http:
        endpoint: 127.0.0.1:4318

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 800
  # It also keeps one exporter's full queue from making the agent resend to the other.
  batch:
    send_batch_size: 128
    send_batch_max_size: 128

exporters:
  otlp_http/backend:
    endpoint: ${env:BACKEND_ENDPOINT}
  otlp_grpc/forwarder:
    endpoint: ${env:FORWARDER_ENDPOINT:-127.0.0.1:14317}
    tls:
      insecure: true
    timeout: 30s
    sending_queue:
      queue_size: 200 # Batches. A stopped forwarder must not use up the back end's memory.

service:
  pipelines:
    # Add no sampler before the forwarder: its pass rate would describe only what the sampler kept.
    traces:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [otlp_http/backend, otlp_grpc/forwarder]
    # Some frameworks put the messages in log records.
    logs:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [otlp_http/backend, otlp_grpc/forwarder]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [otlp_http/backend]
