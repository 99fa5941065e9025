metadata description = 'A Container Apps environment, and a PostgreSQL server that only its network can reach.'

param name string
param location string
param workspaceId string

@secure()
param databasePassword string

resource network 'Microsoft.Network/virtualNetworks@2023-11-01' = {
  name: name
  location: location
  properties: {
    addressSpace: { addressPrefixes: ['10.43.0.0/23'] }
    subnets: [
      {
        name: 'apps'
        properties: {
          addressPrefix: '10.43.0.0/24'
          delegations: [{ name: 'apps', properties: { serviceName: 'Microsoft.App/environments' } }]
        }
      }
      {
        name: 'database'
        properties: {
          addressPrefix: '10.43.1.0/28'
          delegations: [{ name: 'database', properties: { serviceName: 'Microsoft.DBforPostgreSQL/flexibleServers' } }]
          // The server archives its log through this. Azure adds it, and a redeployment must not drop it.
          serviceEndpoints: [{ service: 'Microsoft.Storage' }]
        }
      }
    ]
  }
}

resource zone 'Microsoft.Network/privateDnsZones@2020-06-01' = {
  name: '${name}.private.postgres.database.azure.com'
  location: 'global'

  resource link 'virtualNetworkLinks' = {
    name: name
    location: 'global'
    properties: { virtualNetwork: { id: network.id }, registrationEnabled: false }
  }
}

// The smallest size will do: its load grows with replicas and budget, not with traffic.
resource server 'Microsoft.DBforPostgreSQL/flexibleServers@2022-12-01' = {
  name: '${name}-${uniqueString(resourceGroup().id)}'
  location: location
  dependsOn: [zone::link]
  sku: { name: 'Standard_B1ms', tier: 'Burstable' }
  properties: {
    version: '16'
    administratorLogin: 'forwarder'
    administratorLoginPassword: databasePassword
    storage: { storageSizeGB: 32 }
    backup: { backupRetentionDays: 7 }
    network: { delegatedSubnetResourceId: '${network.id}/subnets/database', privateDnsZoneArmResourceId: zone.id }
  }

  resource database 'databases' = {
    name: 'forwarder'
    properties: { charset: 'UTF8', collation: 'en_US.utf8' }
  }
}

resource environment 'Microsoft.App/managedEnvironments@2024-03-01' = {
  name: name
  location: location
  properties: {
    vnetConfiguration: { infrastructureSubnetId: '${network.id}/subnets/apps' }
    workloadProfiles: [{ name: 'Consumption', workloadProfileType: 'Consumption' }]
    appLogsConfiguration: { destination: 'azure-monitor' }
  }
}

resource logs 'Microsoft.Insights/diagnosticSettings@2021-05-01-preview' = {
  name: name
  scope: environment
  properties: { workspaceId: workspaceId, logs: [{ categoryGroup: 'allLogs', enabled: true }] }
}

var tls = 'sslmode=verify-full&sslrootcert=/etc/ssl/certs/ca-certificates.crt'

output environmentId string = environment.id

@description('It holds no password. That goes in PGPASSWORD.')
output databaseUrl string = 'postgresql://forwarder@${server.properties.fullyQualifiedDomainName}/forwarder?${tls}'
