"""JUDGE=local: Microsoft's open evaluators and the team's rubrics, through an OpenAI-compatible endpoint."""
