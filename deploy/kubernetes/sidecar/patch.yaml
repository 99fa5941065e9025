apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    metadata:
      labels:
        azure.workload.identity/use: "true"
    spec:
      initContainers:
        - name: otel-eval-forwarder
          image: otel-eval-forwarder:local
          restartPolicy: Always # A native sidecar: it starts before the agent and stops after it.
          envFrom:
            - configMapRef: {name: otel-eval-forwarder}
            - secretRef: {name: otel-eval-forwarder}
          env:
            # Required, because without it every pod would spend a whole budget.
            - name: EVAL_FORWARDER_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: otel-eval-forwarder, key: EVAL_FORWARDER_DATABASE_URL}
            # Only this pod may export. The admin port stays on every interface, for the kubelet.
            - {name: EVAL_FORWARDER_GRPC_ADDRESS, value: "127.0.0.1:4317"}
            - {name: EVAL_FORWARDER_HTTP_ADDRESS, value: "127.0.0.1:4318"}
          ports:
            - {name: eval-admin, containerPort: 4319}
          # No readiness probe: a full intake must not take the agent out of its Service.
          startupProbe:
            httpGet: {path: /healthz, port: 4319}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: 4319}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 320Mi}
            limits: {memory: 640Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: otel-eval-forwarder, mountPath: /var/lib/otel-eval-forwarder}
      volumes:
        # It outlives a crash of the container. When the pod stops, candidates go to PostgreSQL.
        - name: otel-eval-forwarder
          emptyDir: {sizeLimit: 4Gi}
