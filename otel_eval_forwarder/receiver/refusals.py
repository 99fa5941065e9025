"""How each refusal is spelt in HTTP and gRPC, after OTLP's "Failures" and "Throttling" sections.

Exporters retry 503 and UNAVAILABLE but drop the data after 500, INTERNAL or UNKNOWN. So whatever is
not the request's own fault is `RETRY`. RESOURCE_EXHAUSTED without RetryInfo is not retried.
"""

from enum import Enum

from google.protobuf.duration_pb2 import Duration
from google.rpc import code_pb2, error_details_pb2, status_pb2

RETRY_SECONDS = 1  # An SDK gives an export 10 s in all, so a longer pause leaves it few tries.


class Refusal(Enum):
    INVALID = ("invalid", 400, code_pb2.INVALID_ARGUMENT)
    DENIED = ("denied", 401, code_pb2.UNAUTHENTICATED)
    NOT_FOUND = ("invalid", 404, code_pb2.NOT_FOUND)
    NOT_POST = ("invalid", 405, code_pb2.UNIMPLEMENTED)
    TOO_LARGE = ("too_large", 413, code_pb2.RESOURCE_EXHAUSTED)
    UNSUPPORTED = ("invalid", 415, code_pb2.INVALID_ARGUMENT)
    RETRY = ("retry", 503, code_pb2.UNAVAILABLE)

    def __init__(self, label: str, http_status: int, grpc_code: int) -> None:
        self.label, self.http_status, self.grpc_code = label, http_status, grpc_code


class RefusedError(Exception):
    def __init__(self, refusal: Refusal, message: str) -> None:
        super().__init__(message)
        self.refusal = refusal

    def status(self) -> status_pb2.Status:
        status = status_pb2.Status(code=self.refusal.grpc_code, message=str(self))
        if self.refusal is Refusal.RETRY:
            status.details.add().Pack(retry_info())
        return status


def retry_info() -> error_details_pb2.RetryInfo:
    return error_details_pb2.RetryInfo(retry_delay=Duration(seconds=RETRY_SECONDS))
