apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: otel-eval-forwarder
spec:
  serviceName: otel-eval-forwarder
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: otel-eval-forwarder}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: otel-eval-forwarder
        azure.workload.identity/use: "true"
    spec:
      serviceAccountName: otel-eval-forwarder
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch # Otherwise each mount opens the private files to the group.
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: otel-eval-forwarder}
      containers:
        - name: otel-eval-forwarder
          image: otel-eval-forwarder:local
          envFrom:
            - configMapRef: {name: otel-eval-forwarder}
            - secretRef: {name: otel-eval-forwarder}
          env:
            # Required, because without it every replica would spend a whole budget.
            - name: EVAL_FORWARDER_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: otel-eval-forwarder, key: EVAL_FORWARDER_DATABASE_URL}
          ports:
            - {name: otlp-grpc, containerPort: 4317}
            - {name: eval-admin, containerPort: 4319}
          startupProbe:
            httpGet: {path: /healthz, port: 4319}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: 4319}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: 4319}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 640Mi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/otel-eval-forwarder}
  volumeClaimTemplates:
    # The storage class must give a disk, as AKS's default does. SQLite is not safe on NFS or Azure Files.
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: otel-eval-forwarder
spec:
  clusterIP: None # The name resolves to every ready replica, which is how the Collectors find them.
  selector: {app.kubernetes.io/name: otel-eval-forwarder}
  ports:
    - {name: otlp-grpc, port: 4317, appProtocol: grpc}
    - {name: eval-admin, port: 4319}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: otel-eval-forwarder
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: otel-eval-forwarder}
