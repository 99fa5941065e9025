# A shared gateway. Agents export to the Service `otel-eval-gateway`, whose Collectors send all of a
# trace to one forwarder.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - ../../collector
  - forwarder.yaml
  - collector.yaml
  - network-policy.yaml
labels:
  - pairs: {app.kubernetes.io/part-of: otel-eval-gateway}
    includeTemplates: true
images:
  - name: otel-eval-forwarder
    newName: otel-eval-forwarder # Your registry's name for the image that you built.
    newTag: local
