# The identity and the settings, for the sidecar and the gateway alike.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - service-account.yaml
configMapGenerator:
  - name: otel-eval-forwarder
    envs: [settings.env]
