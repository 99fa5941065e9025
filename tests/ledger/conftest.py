from tests.judging.conftest import foundry, sidecar, start

__all__ = ["foundry", "sidecar", "start"]
