"""`serve`"""

import os

from otel_eval_forwarder.cli.output import start


def serve() -> None:
    """Run the sidecar.

    It receives OTLP, chooses agents' turns, and has them judged.

    It listens on 127.0.0.1: port 4317 for gRPC, 4318 for HTTP, and 4319 for the dashboard, probes and
    metrics.

    Set FOUNDRY_PROJECT_ENDPOINT and FOUNDRY_MODEL_NAME for Foundry, or EVAL_FORWARDER_JUDGE=local with
    EVAL_FORWARDER_JUDGE_URL. Without a judge it is a dry run, which spends nothing.

    EVAL_FORWARDER_BUDGET (25) turns are judged for each agent in each EVAL_FORWARDER_WINDOW_SECONDS
    (3600), up to EVAL_FORWARDER_DAILY_LIMIT (1000) a day.
    """
    settings = start()
    # NumPy and SciPy would each start a thread for every core of the node, and those spin while they wait.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from otel_eval_forwarder.app import serving
    from otel_eval_forwarder.model.windows import Clock

    serving.serve(settings, Clock())
