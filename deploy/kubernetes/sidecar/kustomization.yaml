# Adds the forwarder, as a native sidecar, to every Deployment that has the label below.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - ../base
patches:
  - path: patch.yaml
    target:
      kind: Deployment
      labelSelector: otel-eval-forwarder/sidecar=true
