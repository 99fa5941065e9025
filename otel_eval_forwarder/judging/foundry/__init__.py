"""Microsoft Foundry's evaluation API."""
