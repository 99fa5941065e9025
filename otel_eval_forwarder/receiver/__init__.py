"""The OTLP servers, gRPC and HTTP."""
