apiVersion: apps/v1
kind: Deployment
metadata:
  name: otel-eval-gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: otel-eval-gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: otel-eval-gateway}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: collector
          image: otel/opentelemetry-collector-contrib:0.160.0
          args: [--config=/etc/collector/load-balancing.yaml]
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - {name: FORWARDER_HOST, value: otel-eval-forwarder.$(NAMESPACE).svc}
          ports:
            - {name: otlp-grpc, containerPort: 4317}
            - {name: otlp-http, containerPort: 4318}
          livenessProbe:
            httpGet: {path: /, port: 13133}
          readinessProbe:
            httpGet: {path: /, port: 13133}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/collector}
      volumes:
        - name: config
          configMap: {name: otel-eval-gateway}
---
apiVersion: v1
kind: Service
metadata:
  name: otel-eval-gateway
spec:
  selector: {app.kubernetes.io/name: otel-eval-gateway}
  ports:
    - {name: otlp-grpc, port: 4317, appProtocol: grpc}
    - {name: otlp-http, port: 4318, appProtocol: http}
