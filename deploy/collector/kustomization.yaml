# Lends the load-balancing configuration to kubernetes/gateway.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: otel-eval-gateway
    files: [load-balancing.yaml]
