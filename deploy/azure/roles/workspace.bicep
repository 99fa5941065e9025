metadata description = 'Gives an identity roles on a Log Analytics workspace.'

param name string
param principalId string
param roles string[]

resource workspace 'Microsoft.OperationalInsights/workspaces@2022-10-01' existing = {
  name: name
}

resource grants 'Microsoft.Authorization/roleAssignments@2022-04-01' = [
  for role in roles: {
    name: guid(workspace.id, principalId, role)
    scope: workspace
    properties: {
      principalId: principalId
      principalType: 'ServicePrincipal'
      roleDefinitionId: subscriptionResourceId('Microsoft.Authorization/roleDefinitions', role)
    }
  }
]
