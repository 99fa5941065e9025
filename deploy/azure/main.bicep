metadata description = 'otel-eval-forwarder as an always-on gateway in Azure Container Apps, with PostgreSQL.'

@description('The name of the container app, and the stem of the other names.')
@minLength(2)
@maxLength(32)
param name string = 'otel-eval-forwarder'

param location string = resourceGroup().location

@description('The resource ID of the container registry that holds the image.')
param registryId string

@description('The image within that registry, as NAME:TAG.')
param image string

@description('The resource ID of the Foundry project: /subscriptions/.../accounts/ACCOUNT/projects/PROJECT.')
param foundryProjectId string

@description('The name of the model deployment that judges.')
param judgeModel string

@description('The resource ID of the Application Insights resource that is connected to the project.')
param appInsightsId string

@description('The resource ID of its Log Analytics workspace. The gateway logs there too.')
param workspaceId string

@description('True opens OTLP/HTTP to the internet, behind TLS and the token. False keeps it in the environment.')
param publicIngress bool

@description('The bearer token that exporters must send.')
@secure()
@minLength(24)
param otlpToken string

@description('The token for metrics, pages, flush and purge.')
@secure()
@minLength(24)
param adminToken string

@description('Azure wants three of: capitals, small letters, digits, symbols.')
@secure()
@minLength(16)
param databasePassword string

@description('Further settings, which win over those below: { EVAL_FORWARDER_BUDGET: 50 }.')
param settings object = {}

@description('False if the project can already read the traces. Azure refuses to assign a role a second time.')
param grantProjectRoles bool = true

var roles = {
  acrPull: '7f951dda-4ed3-4680-a7ca-43fe172d538d'
  foundryUser: '53ca6127-db72-4b80-b1b0-d745d6d5456d'
  logAnalyticsReader: '73c42c96-874c-492b-b04d-ab87d138a893'
  monitoringMetricsPublisher: '3913510d-42f4-4e42-8a64-420c390055eb'
  privilegedMonitoringDataReader: 'dbc9c667-e97f-4491-aee6-90b9cf960190'
  reader: 'acdd72a7-3385-48ef-bd42-f606fba81ae7'
}
var traceReader = [roles.logAnalyticsReader, roles.privilegedMonitoringDataReader]

var defaults = {
  AZURE_TOKEN_CREDENTIALS: 'ManagedIdentityCredential'
  EVAL_FORWARDER_DELIVER: 'chosen'
  EVAL_FORWARDER_DELIVER_WITH_ENTRA: 'true'
  // With the queues, well under the 4 GiB of disk that a replica with one vCPU gets.
  EVAL_FORWARDER_MAX_INTAKE_BYTES: '1GiB'
}

// An ID is /subscriptions/[2]/resourceGroups/[4]/providers/NAMESPACE/TYPE/[8], then perhaps /TYPE/[10].
var registryPath = split(registryId, '/')
var projectPath = split(foundryProjectId, '/')
var insightsPath = split(appInsightsId, '/')
var workspacePath = split(workspaceId, '/')

resource identity 'Microsoft.ManagedIdentity/userAssignedIdentities@2023-01-31' = {
  name: name
  location: location
}

module registry 'roles/registry.bicep' = {
  name: '${name}-registry'
  scope: resourceGroup(registryPath[2], registryPath[4])
  params: { name: registryPath[8], principalId: identity.properties.principalId, role: roles.acrPull }
}

module foundry 'roles/foundry.bicep' = {
  name: '${name}-foundry'
  scope: resourceGroup(projectPath[2], projectPath[4])
  params: {
    accountName: projectPath[8]
    projectName: projectPath[10]
    principalId: identity.properties.principalId
    role: roles.foundryUser
  }
}

// The forwarder delivers picks, confirms their arrival, and reads content for `backfill`.
module forwarderOnInsights 'roles/insights.bicep' = {
  name: '${name}-insights'
  scope: resourceGroup(insightsPath[2], insightsPath[4])
  params: {
    name: insightsPath[8]
    principalId: identity.properties.principalId
    roles: concat(traceReader, [roles.monitoringMetricsPublisher])
  }
}

module forwarderOnWorkspace 'roles/workspace.bicep' = {
  name: '${name}-workspace'
  scope: resourceGroup(workspacePath[2], workspacePath[4])
  params: { name: workspacePath[8], principalId: identity.properties.principalId, roles: traceReader }
}

// Foundry fetches the traces as the project, not as the caller.
module projectOnInsights 'roles/insights.bicep' = if (grantProjectRoles) {
  name: '${name}-project-insights'
  scope: resourceGroup(insightsPath[2], insightsPath[4])
  params: {
    name: insightsPath[8]
    principalId: foundry.outputs.projectPrincipalId
    roles: concat(traceReader, [roles.reader])
  }
}

module projectOnWorkspace 'roles/workspace.bicep' = if (grantProjectRoles) {
  name: '${name}-project-workspace'
  scope: resourceGroup(workspacePath[2], workspacePath[4])
  params: { name: workspacePath[8], principalId: foundry.outputs.projectPrincipalId, roles: traceReader }
}

module platform 'platform.bicep' = {
  name: '${name}-platform'
  params: { name: name, location: location, workspaceId: workspaceId, databasePassword: databasePassword }
}

resource insights 'Microsoft.Insights/components@2020-02-02' existing = {
  name: insightsPath[8]
  scope: resourceGroup(insightsPath[2], insightsPath[4])
}

module gateway 'gateway.bicep' = {
  name: '${name}-gateway'
  dependsOn: [forwarderOnInsights, forwarderOnWorkspace, projectOnInsights, projectOnWorkspace]
  params: {
    name: name
    location: location
    environmentId: platform.outputs.environmentId
    identityId: identity.id
    registryServer: registry.outputs.server
    image: image
    publicIngress: publicIngress
    otlpToken: otlpToken
    adminToken: adminToken
    databasePassword: databasePassword
    connectionString: insights.properties.ConnectionString
    settings: union(
      defaults,
      {
        AZURE_CLIENT_ID: identity.properties.clientId
        FOUNDRY_PROJECT_ENDPOINT: foundry.outputs.endpoint
        FOUNDRY_MODEL_NAME: judgeModel
        APPINSIGHTS_RESOURCE_ID: appInsightsId
        EVAL_FORWARDER_DATABASE_URL: platform.outputs.databaseUrl
        EVAL_FORWARDER_ADMIN_HOSTS: name
      },
      settings
    )
  }
}

@description('For OTEL_EXPORTER_OTLP_ENDPOINT, with the protocol http/protobuf.')
output otlpEndpoint string = gateway.outputs.endpoint

@description('Agents that run in this environment need no public ingress.')
output environmentId string = platform.outputs.environmentId
