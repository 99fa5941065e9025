# The sample agent with a sidecar in each pod. Put your own Deployment in its place.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - agent.yaml
  - ../../compose
components:
  - ../sidecar
images:
  - name: otel-eval-forwarder
    newName: otel-eval-forwarder # Your registry's name for the image that you built.
    newTag: local
