metadata description = 'The container app. main.bicep describes the parameters.'

param name string
param location string
param environmentId string
param identityId string
param registryServer string
param image string
param publicIngress bool
param settings object

@secure()
param otlpToken string

@secure()
param adminToken string

@secure()
param databasePassword string

@secure()
param connectionString string

var plainVariables = [for setting in items(settings): { name: setting.key, value: string(setting.value) }]
var secretVariables = [
  { name: 'EVAL_FORWARDER_OTLP_TOKEN', secretRef: 'otlp-token' }
  { name: 'EVAL_FORWARDER_ADMIN_TOKEN', secretRef: 'admin-token' }
  { name: 'APPLICATIONINSIGHTS_CONNECTION_STRING', secretRef: 'connection-string' }
  { name: 'PGPASSWORD', secretRef: 'database-password' }
]

resource app 'Microsoft.App/containerApps@2024-03-01' = {
  name: name
  location: location
  identity: { type: 'UserAssigned', userAssignedIdentities: { '${identityId}': {} } }
  properties: {
    environmentId: environmentId
    workloadProfileName: 'Consumption'
    configuration: {
      activeRevisionsMode: 'Single'
      registries: [{ server: registryServer, identity: identityId }]
      secrets: [
        { name: 'otlp-token', value: otlpToken }
        { name: 'admin-token', value: adminToken }
        { name: 'connection-string', value: connectionString }
        { name: 'database-password', value: databasePassword }
      ]
      ingress: {
        external: publicIngress
        targetPort: 4318
        transport: 'http'
        allowInsecure: false
        // gRPC and the admin port are plain TCP, so they never leave the environment.
        additionalPortMappings: [
          { external: false, targetPort: 4317 }
          { external: false, targetPort: 4319 }
        ]
      }
    }
    template: {
      // Never none, since windows close and runs are polled with no request coming in.
      // Never two, since ingress cannot route by trace ID.
      scale: { minReplicas: 1, maxReplicas: 1 }
      terminationGracePeriodSeconds: 30
      // SQLite is not safe on Azure Files. What must outlive the replica is in PostgreSQL.
      volumes: [{ name: 'state', storageType: 'EmptyDir' }]
      containers: [
        {
          name: 'forwarder'
          image: '${registryServer}/${image}'
          env: concat(plainVariables, secretVariables)
          resources: { cpu: 1, memory: '2Gi' }
          volumeMounts: [{ volumeName: 'state', mountPath: '/var/lib/otel-eval-forwarder' }]
          probes: [
            { type: 'Startup', httpGet: { path: '/healthz', port: 4319 }, timeoutSeconds: 5, failureThreshold: 10 }
            { type: 'Liveness', httpGet: { path: '/healthz', port: 4319 }, timeoutSeconds: 5, failureThreshold: 6 }
            { type: 'Readiness', httpGet: { path: '/readyz', port: 4319 }, timeoutSeconds: 5, failureThreshold: 3 }
          ]
        }
      ]
    }
  }
}

output endpoint string = 'https://${app.properties.configuration.ingress.fqdn}'
