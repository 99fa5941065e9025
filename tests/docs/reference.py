"""The reference pages, written from the declarations. `make docs` saves them."""

from pathlib import Path

from otel_eval_forwarder import metrics
from otel_eval_forwarder.settings.declared import GROUPS, Settings
from otel_eval_forwarder.settings.environment import SECRETS
from otel_eval_forwarder.settings.types import PREFIX, variables

DOCS = Path(__file__).parents[2] / "docs"

EVERYDAY = [
    *("judge", "judge_url", "judge_model", "judge_api_key", "foundry_endpoint", "foundry_model"),
    *(
        "evaluators",
        "rubrics_file",
        "budget",
        "daily_limit",
        "daily_cost_limit",
        "input_price",
        "output_price",
    ),
    *("always_judge", "redact", "webhook_url", "state_dir"),
]

SETTINGS = f"""# Settings

Settings are environment variables. Put `{PREFIX}` before each name below, except those marked *as is*, which
keep Azure's spelling. `DefaultAzureCredential` reads its own variables too. Start with the first table.

- An empty variable counts as unset. Spaces and a pair of quotes around a value are dropped.
- Lists and `NAME=VALUE` pairs have commas between them. Sizes take a unit, such as `512MiB`.
- A *secret* can also come from a file: `{PREFIX}OTLP_TOKEN_FILE=/run/secrets/otlp`. It is never printed.
- A wrong value stops the start with exit status 2. A misspelt name gets a warning with the nearest right one.
"""

METRICS = f"""# Metrics

The admin port serves these at `/metrics`, with Prometheus' usual `process_` metrics. Put `{metrics.PREFIX}`
before each name. No label holds a prompt, and `{PREFIX}MAX_AGENTS` bounds the `agent` label.
[Deploying](deploying.md#alerts-and-dashboard) has alert rules and a Grafana dashboard.
"""


def _shown(default):
    if default in (None, (), {}, "{}") or repr(default) == "PydanticUndefined":
        return ""
    if isinstance(default, tuple):
        return f"`{','.join(default)}`"
    return f"`{str(default).lower() if isinstance(default, bool) else default}`"


def _setting(field):
    declared = Settings.model_fields[field]
    names = " or ".join(f"`{name.removeprefix(PREFIX)}`" for name in variables(field))
    marks = ["as is"] * (not variables(field)[0].startswith(PREFIX)) + ["secret"] * (field in SECRETS)
    choices = getattr(declared.annotation, "__args__", ())
    is_choice = choices and isinstance(choices[0], str)
    one_of = " One of " + ", ".join(map(_shown, choices)) + "." if is_choice else ""
    marked = f"{names} (*{', '.join(marks)}*)" if marks else names
    return f"| {marked} | {_shown(declared.default)} | {declared.description}{one_of} |"


def settings_page():
    sections = {"## Everyday settings": EVERYDAY}
    for group in GROUPS:
        sections[f"## {group.__doc__}"] = [field for field in group.model_fields if field not in EVERYDAY]
    lines = [SETTINGS]
    for heading, fields in sections.items():
        lines += [heading, "", "| Name | Default | Meaning |", "|---|---|---|", *map(_setting, fields), ""]
    return "\n".join(lines)


def _metric(name, labels, text):
    braces = f"{{{','.join(labels)}}}" if labels else ""
    return f"| `{name}{braces}` | {text} |"


def metrics_page():
    head = ["", "| Metric | Meaning |", "|---|---|"]
    lines = [METRICS, "## Of this process", "", "Counters restart with it. In a fleet, add them up.", *head]
    for one in vars(metrics.Metrics()).values():
        for family in one.describe() if hasattr(one, "describe") else ():
            name = family.name.removeprefix(metrics.PREFIX) + "_total" * (family.type == "counter")
            lines.append(_metric(name, one._labelnames, family.documentation))
    lines += ["", "## From the ledger", ""]
    lines += [
        "These outlive restarts, and are alike on every replica, so take their `max`. Figures of quality",
        "cover 24 hours. `pass_rate`, `all_pass_rate` and `label_pass_rate` have",
        "95% intervals in `_low` and `_high`. The `all_` and `label_` gauges add up versions, take a",
        "label's ten commonest values, and with many agents lag by five minutes.",
        *head,
    ]
    listed = (gauge for gauge in metrics.LEDGER_GAUGES if not gauge.name.endswith(("_low", "_high")))
    lines += [_metric(gauge.name, gauge.labels, gauge.help) for gauge in listed]
    return "\n".join(lines) + "\n"


PAGES = {"settings.md": settings_page, "metrics.md": metrics_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (DOCS / name).write_text(page(), encoding="utf-8")
