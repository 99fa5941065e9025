metadata description = 'Gives an identity roles on an Application Insights resource.'

param name string
param principalId string
param roles string[]

resource insights 'Microsoft.Insights/components@2020-02-02' existing = {
  name: name
}

resource grants 'Microsoft.Authorization/roleAssignments@2022-04-01' = [
  for role in roles: {
    name: guid(insights.id, principalId, role)
    scope: insights
    properties: {
      principalId: principalId
      principalType: 'ServicePrincipal'
      roleDefinitionId: subscriptionResourceId('Microsoft.Authorization/roleDefinitions', role)
    }
  }
]
