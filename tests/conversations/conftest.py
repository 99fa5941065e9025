from tests.judging.conftest import foundry, start

__all__ = ["foundry", "start"]
