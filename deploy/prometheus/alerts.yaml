# Each Prometheus job is taken to be one fleet. Its replicas' counters are summed. Gauges that come from
# the ledger are the same on every replica, so the largest stands for all.
# increase() misses what a counter held when it first appeared. `x unless x offset` counts that too.
groups:
  - name: otel-eval-forwarder
    rules:
      - record: job_agent_outcome:eval_forwarder_traces:increase1h
        expr: |
          sum by (job, agent, outcome) (
            (eval_forwarder_traces_total unless eval_forwarder_traces_total offset 1h)
            or increase(eval_forwarder_traces_total[1h])
          )

      # An agent's key without its version, so that a new release is compared with the one before. The
      # version follows the name, or is a key attribute whose name ends in `version`.
      - record: job_agent_evaluator:eval_forwarder_pass_rate_samples:enough
        expr: |
          label_replace(
            label_replace(
              max by (job, agent, evaluator) (eval_forwarder_pass_rate_samples) >= 50,
              "unversioned", "$1$2", "agent", `([^\[]*?)(?::[^:\[]*?)?( \[.*)?`
            ),
            "unversioned", "$1$2", "unversioned", `(.*) \[[^=\]]*version=[^\]]*\](.*)`
          )

      - alert: EvalForwarderNothingEligible
        expr: |
          sum by (job, agent) (
            job_agent_outcome:eval_forwarder_traces:increase1h{outcome!~"no_agent_span|filtered"}
          ) >= 20
          unless on (job, agent)
          job_agent_outcome:eval_forwarder_traces:increase1h{outcome=~"eligible|duplicate"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: None of the last hour's traces of {{ $labels.agent }} can be judged.
          description: The agent's page on the admin port gives each refusal's cause and its fix.

      - alert: EvalForwarderNoAgentTraces
        expr: |
          group by (job) (eval_forwarder_open_traces)
          unless on (job)
          job_agent_outcome:eval_forwarder_traces:increase1h{outcome!~"no_agent_span|filtered"} > 0
        for: 5h
        labels: {severity: info}
        annotations:
          summary: No agent's trace has arrived for hours.
          description: Check the exporters' endpoint, the filters, and that agents emit invoke_agent spans.

      # Twice the 30 minutes that a pick may wait for Application Insights.
      - alert: EvalForwarderOutboxStuck
        expr: max by (job) (eval_forwarder_outbox_oldest_seconds) > 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A pick has waited {{ $value | humanizeDuration }} for its run.
          description: Unless a daily limit holds it back, run `otel-eval-forwarder check`.

      - alert: EvalForwarderDailyLimitReached
        expr: |
          max by (job) (eval_forwarder_daily_spent_traces)
          >= (max by (job) (eval_forwarder_daily_limit_traces) > 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The daily limit is spent, at {{ $value }} traces.
          description: Nothing more is judged before 00:00 UTC. Raise EVAL_FORWARDER_DAILY_LIMIT or lower the budgets.

      # The limit is spread over the day, so it cuts budgets long before it is reached.
      - alert: EvalForwarderBudgetsCut
        expr: |
          sum by (job) (
            (eval_forwarder_limited_total unless eval_forwarder_limited_total offset 3h)
            or increase(eval_forwarder_limited_total[3h])
          ) > 0
        labels: {severity: info}
        annotations:
          summary: The daily limit is cutting budgets.
          description: Diverse picks go first. Raise EVAL_FORWARDER_DAILY_LIMIT to fill the budgets.

      - alert: EvalForwarderLowCoverage
        expr: max by (job, agent, evaluator) (eval_forwarder_coverage) < 0.7
        for: 3h
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.evaluator }} on {{ $labels.agent }} speaks for only
            {{ $value | humanizePercentage }} of the traffic.
          description: Many windows have no scored baseline. Look for missing, failed or expired picks.

      # The two days' 95% intervals do not overlap, and each rests on 50 verdicts or more. The default
      # budget gives 120 a day, which show a fall from 90% to about 75%, and no smaller one.
      - alert: EvalForwarderPassRateFalling
        expr: |
          (
            max by (job, agent, evaluator) (eval_forwarder_pass_rate_high)
            * on (job, agent, evaluator) group_left (unversioned)
            sgn(job_agent_evaluator:eval_forwarder_pass_rate_samples:enough)
          )
          < on (job, unversioned, evaluator) group_left ()
          max by (job, unversioned, evaluator) (
            max by (job, agent, evaluator) (eval_forwarder_pass_rate_low offset 1d)
            * on (job, agent, evaluator) group_left (unversioned)
            sgn(job_agent_evaluator:eval_forwarder_pass_rate_samples:enough offset 1d)
          )
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.agent }} passes {{ $labels.evaluator }} less often than a day ago, at most
            {{ $value | humanizePercentage }} of the time.
          description: The agent's page on the admin port lists the failures, with the judge's reasons.

      - alert: EvalForwarderOpenFinding
        expr: max by (job, agent) (eval_forwarder_open_findings) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.agent }} has kinds of request that fail: {{ $value }}."
          description: Run `otel-eval-forwarder findings`. It ends when they pass again or are dismissed.

      - alert: EvalForwarderVersionWorse
        expr: max by (job, agent) (eval_forwarder_version_worse) == 1
        labels: {severity: warning}
        annotations:
          summary: The newest version of {{ $labels.agent }} is worse than the one before.
          description: "`otel-eval-forwarder compare` says how."

      - alert: EvalForwarderSafetyFailure
        expr: max by (job, agent, evaluator) (eval_forwarder_safety_failures) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.agent }} failed {{ $labels.evaluator }} in the last 24 hours."
          description: The agent's page on the admin port lists the failures. A review can overturn one.

      # The day's share has risen by half within three hours. A new agent or version is held to 5%.
      - alert: EvalForwarderUnansweredJump
        expr: |
          sum by (job, agent) (job_agent_outcome:eval_forwarder_traces:increase1h{outcome="no_response"}) >= 10
          and on (job, agent)
          max by (job, agent) (eval_forwarder_unanswered_share)
          > 0.005 + 1.5 * (
            max by (job, agent) (eval_forwarder_unanswered_share offset 3h)
            or 0.03 * sgn(max by (job, agent) (eval_forwarder_unanswered_share))
          )
        labels: {severity: warning}
        annotations:
          summary: More turns of {{ $labels.agent }} get no answer.
          description: "`otel-eval-forwarder findings` groups them by their error."

      - alert: EvalForwarderRefusedJump
        expr: |
          sum by (job, agent) (
            job_agent_outcome:eval_forwarder_traces:increase1h{outcome!~"eligible|duplicate|no_response|no_agent_span|filtered"}
          ) >= 10
          and on (job, agent)
          max by (job, agent) (eval_forwarder_refused_share)
          > 0.005 + 1.5 * (
            max by (job, agent) (eval_forwarder_refused_share offset 3h)
            or 0.03 * sgn(max by (job, agent) (eval_forwarder_refused_share))
          )
        labels: {severity: warning}
        annotations:
          summary: More turns of {{ $labels.agent }} are refused, and no pass rate covers them.
          description: The agent's page on the admin port gives each refusal's cause and its fix.

      # The limit on turns has its own alert above.
      - alert: EvalForwarderSpendingStopped
        expr: max by (job, cause) (eval_forwarder_spending_stopped{cause!="daily_limit"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Nothing is being judged, because of the {{ $labels.cause }}.
          description: "`otel-eval-forwarder spending` shows what is spent and what waits."

      - alert: EvalForwarderJudgeFailing
        expr: max by (job) (eval_forwarder_judge_failing) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The judge keeps failing, so picks wait.
          description: Every page, and `otel-eval-forwarder results`, begins with the cause and its fix.

      - alert: EvalForwarderWebhookFailing
        expr: max by (job) (eval_forwarder_alerts_waiting) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Alerts are not reaching the webhook.
          description: The log has its answer. Check EVAL_FORWARDER_WEBHOOK_URL.

      - alert: EvalForwarderDown
        expr: up == 0 and on (job, instance) last_over_time(eval_forwarder_open_traces[1d])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Prometheus cannot scrape {{ $labels.instance }}.
          description: Read its log. If EVAL_FORWARDER_ADMIN_TOKEN is set, the scrape must send it.

      - alert: EvalForwarderLedgerUnreachable
        expr: min by (job) (eval_forwarder_ledger_up) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A replica cannot read the database.
          description: It keeps receiving, and catches up afterwards. While none can read it, nothing is judged.

      - alert: EvalForwarderRefusingExports
        expr: sum by (job, result) (rate(eval_forwarder_exports_total{result!="accepted"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Exports keep being refused, as {{ $labels.result }}.
          description: With `retry` the intake is full or cannot be written. Otherwise look at the exporter.

      - alert: EvalForwarderLosingDeliveries
        expr: |
          sum by (job) (
            (eval_forwarder_deliveries_total{result=~"rejected|dropped"} unless eval_forwarder_deliveries_total offset 30m)
            or increase(eval_forwarder_deliveries_total{result=~"rejected|dropped"}[30m])
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: Traces are not reaching Application Insights.
          description: It rejects them, or their queue is full. Run `otel-eval-forwarder check`.

      - alert: EvalForwarderLosingRelayedExports
        expr: |
          sum by (job) (
            (eval_forwarder_relayed_total{result=~"rejected|dropped"} unless eval_forwarder_relayed_total offset 30m)
            or increase(eval_forwarder_relayed_total{result=~"rejected|dropped"}[30m])
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: Exports are not reaching the relay's back end.
          description: It rejects them, or their queue is full. Check EVAL_FORWARDER_RELAY_ENDPOINT.

      - alert: EvalForwarderStepFailing
        expr: sum by (job, step) (rate(eval_forwarder_errors_total[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The background step {{ $labels.step }} keeps failing.
          description: The log gives the cause.
