"""Every group of settings, as one value. `docs/settings.md` is generated from the groups."""

from otel_eval_forwarder.settings.alerting import Alerting
from otel_eval_forwarder.settings.delivering import Delivering, Relaying
from otel_eval_forwarder.settings.judging import Evaluating
from otel_eval_forwarder.settings.listening import Listening
from otel_eval_forwarder.settings.local_judge import LocalJudging
from otel_eval_forwarder.settings.privacy import Redacting
from otel_eval_forwarder.settings.reading import Assembling
from otel_eval_forwarder.settings.requesting import Requesting
from otel_eval_forwarder.settings.sampling import Sampling
from otel_eval_forwarder.settings.spending import Spending
from otel_eval_forwarder.settings.storing import Storing

GROUPS = (
    Listening,
    Assembling,
    Spending,
    Sampling,
    Requesting,
    Evaluating,
    LocalJudging,
    Alerting,
    Redacting,
    Delivering,
    Relaying,
    Storing,
)


class Settings(
    Listening,
    Assembling,
    Spending,
    Sampling,
    Requesting,
    Evaluating,
    LocalJudging,
    Alerting,
    Redacting,
    Delivering,
    Relaying,
    Storing,
):
    @property
    def sending(self) -> bool:
        """Whether turns are really judged. A judge that lacks its endpoint makes a dry run."""
        endpoint = self.judge_url if self.judge == "local" else self.foundry_endpoint
        return endpoint is not None and not self.dry_run

    @property
    def content_days(self) -> float:
        return min(self.content_retention_days or self.retention_days, self.retention_days)

    def budget_for(self, agent: str) -> int:
        return next(
            (self.agent_budgets[n] for n in agent_names(agent) if n in self.agent_budgets), self.budget
        )


def agent_names(key: str) -> tuple[str, str, str]:
    """What a setting may call the agent `name:version [attribute=value]`, most exact first."""
    versioned = key.partition(" [")[0]
    return key, versioned, versioned.rpartition(":")[0] or versioned
