apiVersion: v1
kind: ServiceAccount
metadata:
  name: otel-eval-forwarder
  annotations:
    # The client ID of the managed identity that is federated with this account.
    azure.workload.identity/client-id: 00000000-0000-0000-0000-000000000000
# Nothing here calls the Kubernetes API. Workload identity mounts a token of its own.
automountServiceAccountToken: false
