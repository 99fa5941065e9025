# From the repository's root: docker build --file deploy/Dockerfile --tag otel-eval-forwarder:local .
FROM python:3.14-slim AS base

FROM base AS build
# For the local judge, build with --build-arg EXTRAS=postgres,local.
ARG EXTRAS=postgres
WORKDIR /src
COPY pyproject.toml README.md ./
COPY otel_eval_forwarder otel_eval_forwarder
# Dependencies come as wheels, so no compiler is needed. Their own test suites are dead weight.
RUN python -m venv --without-pip /opt/venv \
 && python -m pip --python /opt/venv/bin/python install --no-cache-dir --only-binary :all: ".[$EXTRAS]" \
 && find /opt/venv/lib/*/site-packages/numpy /opt/venv/lib/*/site-packages/scipy \
      -type d -name tests -prune -exec rm -r {} +

FROM base
COPY --from=build /opt/venv /opt/venv
COPY --chown=10001 deploy/healthcheck.py /opt/healthcheck.py
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin forwarder \
 && install --directory --owner forwarder --group forwarder --mode 700 /var/lib/otel-eval-forwarder

# Temporary files go beside the state, so that one volume is all that a read-only container needs.
ENV PATH=/opt/venv/bin:$PATH \
    TMPDIR=/var/lib/otel-eval-forwarder \
    EVAL_FORWARDER_STATE_DIR=/var/lib/otel-eval-forwarder \
    EVAL_FORWARDER_GRPC_ADDRESS=0.0.0.0:4317 \
    EVAL_FORWARDER_HTTP_ADDRESS=0.0.0.0:4318 \
    EVAL_FORWARDER_ADMIN_ADDRESS=0.0.0.0:4319

# A number, which Kubernetes needs in order to check `runAsNonRoot`.
USER 10001:10001
VOLUME /var/lib/otel-eval-forwarder
EXPOSE 4317 4318 4319
HEALTHCHECK --interval=30s --timeout=10s --start-period=60s CMD ["python", "/opt/healthcheck.py"]
ENTRYPOINT ["otel-eval-forwarder"]
CMD ["serve"]
