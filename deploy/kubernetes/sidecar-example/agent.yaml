apiVersion: apps/v1
kind: Deployment
metadata:
  name: sample-agent
  labels:
    otel-eval-forwarder/sidecar: "true"
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: sample-agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sample-agent}
    spec:
      serviceAccountName: otel-eval-forwarder
      # The sidecar gets what the agent leaves of this. Add the time that your agent needs to stop.
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: agent
          image: otel-eval-forwarder:local
          command: [python, /opt/agent/agent.py]
          env:
            - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://127.0.0.1:4317"}
            - {name: OTEL_SERVICE_NAME, value: sample-agent}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 128Mi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: script, mountPath: /opt/agent}
      volumes:
        - name: script
          configMap: {name: sample-agent}
