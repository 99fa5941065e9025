# Lends the sample agent to kubernetes/sidecar-example.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: sample-agent
    files: [agent.py]
