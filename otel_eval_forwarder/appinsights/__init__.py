"""Application Insights: delivering traces, confirming their arrival and reading past ones."""
