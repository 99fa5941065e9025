"""Reads the files in which people keep traces. A file's content says what it is, never its name."""

FORMATS = (
    "OTLP as binary or JSON (one export, several, or JSON Lines), the Collector file exporter's files, "
    "Jaeger's and Tempo's JSON, the output of Python's console exporter, Langfuse's and CloudWatch's JSON, "
    "and Application Insights' CSV or JSON, each also in gzip or zstd"
)
