"""OTLP's encodings: requests and files in, one bundle of spans for each trace out."""
