# Whoever can export can spend the budget and move the pass rate.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: otel-eval-gateway
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: otel-eval-gateway}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels: {otel-eval-forwarder/exports: "true"}
      ports: [{port: 4317}, {port: 4318}]
    # For Prometheus. The admin port guards its pages itself.
    - ports: [{port: 4319}]
