# promtool test rules deploy/prometheus/alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 5m

tests:
  - name: Only an agent with traffic and no valid trace on any replica has nothing eligible
    interval: 5m
    input_series:
      - {series: 'eval_forwarder_traces_total{job="f",instance="1",agent="mute",outcome="no_content"}', values: 0+10x30}
      - {series: 'eval_forwarder_traces_total{job="f",instance="1",agent="mute",outcome="eligible"}', values: 7+0x30}
      - {series: 'eval_forwarder_traces_total{job="f",instance="1",agent="mixed",outcome="no_content"}', values: 0+10x30}
      - {series: 'eval_forwarder_traces_total{job="f",instance="2",agent="mixed",outcome="duplicate"}', values: _x15 1+0x15}
      - {series: 'eval_forwarder_traces_total{job="f",instance="1",agent="quiet",outcome="no_content"}', values: 0+1x30}
      - {series: 'eval_forwarder_traces_total{job="f",instance="1",agent="web",outcome="no_agent_span"}', values: 0+99x30}
    promql_expr_test:
      - expr: &firing sum by (alertname, agent, result, step) (ALERTS{alertstate="firing"})
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="EvalForwarderNothingEligible",agent="mute"}', value: 1}

  - name: A fleet that gets no agent's traces is told so, and a busy one is not
    interval: 5m
    input_series:
      - {series: 'eval_forwarder_open_traces{job="idle"}', values: 0+0x80}
      - {series: 'eval_forwarder_open_traces{job="busy"}', values: 0+0x80}
      - {series: 'eval_forwarder_traces_total{job="busy",agent="a",outcome="eligible"}', values: 0+1x80}
    promql_expr_test:
      - expr: &firing_by_job sum by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 6h
        exp_samples:
          - {labels: '{alertname="EvalForwarderNoAgentTraces",job="idle"}', value: 1}

  - name: A stuck outbox is one alert for the fleet, and the usual wait is none
    interval: 5m
    input_series:
      - {series: 'eval_forwarder_outbox_oldest_seconds{job="stuck",instance="1"}', values: 0+300x24}
      - {series: 'eval_forwarder_outbox_oldest_seconds{job="stuck",instance="2"}', values: 0+300x24}
      - {series: 'eval_forwarder_outbox_oldest_seconds{job="slow",instance="3"}', values: 1800+0x24}
    alert_rule_test:
      - {alertname: EvalForwarderOutboxStuck, eval_time: 1h}
      - alertname: EvalForwarderOutboxStuck
        eval_time: 2h
        exp_alerts:
          - exp_labels: {job: stuck, severity: warning}
            exp_annotations:
              summary: A pick has waited 2h 0m 0s for its run.
              description: Unless a daily limit holds it back, run `otel-eval-forwarder check`.

  - name: Replicas' spending is not added up, and a limit of 0 is a choice
    interval: 5m
    input_series:
      - {series: 'eval_forwarder_daily_limit_traces{job="spent"}', values: 1000+0x6}
      - {series: 'eval_forwarder_daily_spent_traces{job="spent"}', values: 1000+0x6}
      - {series: 'eval_forwarder_daily_limit_traces{job="paced",instance="1"}', values: 1000+0x6}
      - {series: 'eval_forwarder_daily_spent_traces{job="paced",instance="1"}', values: 600+0x6}
      - {series: 'eval_forwarder_daily_spent_traces{job="paced",instance="2"}', values: 600+0x6}
      - {series: 'eval_forwarder_limited_total{job="paced",agent="a"}', values: 0 0 0 9 9 9 9}
      - {series: 'eval_forwarder_daily_limit_traces{job="off"}', values: 0+0x6}
      - {series: 'eval_forwarder_daily_spent_traces{job="off"}', values: 0+0x6}
    promql_expr_test:
      - expr: *firing_by_job
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="EvalForwarderDailyLimitReached",job="spent"}', value: 1}
          - {labels: '{alertname="EvalForwarderBudgetsCut",job="paced"}', value: 1}

  - name: Low coverage must last, since a new agent has none until its first scores
    interval: 5m
    input_series:
      - {series: 'eval_forwarder_coverage{job="f",agent="patchy",evaluator="e"}', values: 0.4+0x48}
      - {series: 'eval_forwarder_coverage{job="f",agent="new",evaluator="e"}', values: 0+0x18 0.9+0x30}
    promql_expr_test:
      - {expr: *firing, eval_time: 80m}
      - expr: *firing
        eval_time: 4h
        exp_samples:
          - {labels: '{alertname="EvalForwarderLowCoverage",agent="patchy"}', value: 1}

  - name: A pass rate falls when the intervals part and both samples are large, across versions too
    interval: 5m
    input_series:
      - {series: 'eval_forwarder_pass_rate_samples{job="f",agent="worse",evaluator="e"}', values: 120+0x312}
      - {series: 'eval_forwarder_pass_rate_low{job="f",agent="worse",evaluator="e"}', values: 0.83+0x150 0.6+0x161}
      - {series: 'eval_forwarder_pass_rate_high{job="f",agent="worse",evaluator="e"}', values: 0.95+0x150 0.78+0x161}
      - {series: 'eval_forwarder_pass_rate_samples{job="f",agent="noisy",evaluator="e"}', values: 120+0x312}
      - {series: 'eval_forwarder_pass_rate_low{job="f",agent="noisy",evaluator="e"}', values: 0.83+0x150 0.74+0x161}
      - {series: 'eval_forwarder_pass_rate_high{job="f",agent="noisy",evaluator="e"}', values: 0.95+0x150 0.88+0x161}
      - {series: 'eval_forwarder_pass_rate_samples{job="f",agent="few",evaluator="e"}', values: 120+0x150 10+0x161}
      - {series: 'eval_forwarder_pass_rate_low{job="f",agent="few",evaluator="e"}', values: 0.83+0x150 0.1+0x161}
      - {series: 'eval_forwarder_pass_rate_high{job="f",agent="few",evaluator="e"}', values: 0.95+0x150 0.7+0x161}
      - {series: 'eval_forwarder_pass_rate_samples{job="f",agent="bot:1 [env=a:b]",evaluator="e"}', values: 120+0x150}
      - {series: 'eval_forwarder_pass_rate_low{job="f",agent="bot:1 [env=a:b]",evaluator="e"}', values: 0.83+0x150}
      - {series: 'eval_forwarder_pass_rate_samples{job="f",agent="bot:2 [env=a:b]",evaluator="e"}', values: _x150 60+0x162}
      - {series: 'eval_forwarder_pass_rate_high{job="f",agent="bot:2 [env=a:b]",evaluator="e"}', values: _x150 0.7+0x162}
      - {series: 'eval_forwarder_pass_rate_samples{job="f",agent="bot:2 [env=a:c]",evaluator="e"}', values: _x150 60+0x162}
      - {series: 'eval_forwarder_pass_rate_high{job="f",agent="bot:2 [env=a:c]",evaluator="e"}', values: _x150 0.7+0x162}
      - {series: 'eval_forwarder_pass_rate_samples{job="f",agent="app [service.version=1] [env=a]",evaluator="e"}', values: 120+0x150}
      - {series: 'eval_forwarder_pass_rate_low{job="f",agent="app [service.version=1] [env=a]",evaluator="e"}', values: 0.83+0x150}
      - {series: 'eval_forwarder_pass_rate_samples{job="f",agent="app [service.version=2] [env=a]",evaluator="e"}', values: _x150 60+0x162}
      - {series: 'eval_forwarder_pass_rate_high{job="f",agent="app [service.version=2] [env=a]",evaluator="e"}', values: _x150 0.7+0x162}
    promql_expr_test:
      - expr: *firing
        eval_time: 26h
        exp_samples:
          - {labels: '{alertname="EvalForwarderPassRateFalling",agent="worse"}', value: 1}
          - {labels: '{alertname="EvalForwarderPassRateFalling",agent="bot:2 [env=a:b]"}', value: 1}
          - {labels: '{alertname="EvalForwarderPassRateFalling",agent="app [service.version=2] [env=a]"}', value: 1}

  - name: What is broken fires once for the fleet
    interval: 5m
    input_series:
      - {series: 'eval_forwarder_open_findings{job="f",instance="1",agent="a"}', values: 2+0x12}
      - {series: 'eval_forwarder_open_findings{job="f",instance="2",agent="a"}', values: 2+0x12}
      - {series: 'eval_forwarder_open_findings{job="f",instance="1",agent="sound"}', values: 0+0x12}
      - {series: 'eval_forwarder_version_worse{job="f",agent="a"}', values: 1+0x12}
      - {series: 'eval_forwarder_version_worse{job="f",agent="sound"}', values: 0+0x12}
      - {series: 'eval_forwarder_safety_failures{job="f",agent="a",evaluator="violence"}', values: 1+0x12}
      - {series: 'eval_forwarder_spending_stopped{job="f",cause="pause"}', values: 1+0x12}
      - {series: 'eval_forwarder_spending_stopped{job="f",cause="cost_limit"}', values: 0+0x12}
      - {series: 'eval_forwarder_judge_failing{job="f"}', values: 1+0x12}
      - {series: 'eval_forwarder_alerts_waiting{job="f"}', values: 1+0x12}
    promql_expr_test:
      - expr: *firing
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="EvalForwarderOpenFinding",agent="a"}', value: 1}
          - {labels: '{alertname="EvalForwarderVersionWorse",agent="a"}', value: 1}
          - {labels: '{alertname="EvalForwarderSafetyFailure",agent="a"}', value: 1}
          - {labels: '{alertname="EvalForwarderSpendingStopped"}', value: 1}
          - {labels: '{alertname="EvalForwarderJudgeFailing"}', value: 1}
          - {labels: '{alertname="EvalForwarderWebhookFailing"}', value: 1}

  - name: A jump in unanswered or refused turns fires, and a steady share does not
    interval: 5m
    input_series:
      - {series: 'eval_forwarder_traces_total{job="f",agent="steady",outcome="no_response"}', values: 0+5x60}
      - {series: 'eval_forwarder_unanswered_share{job="f",agent="steady"}', values: 0.2+0x60}
      - {series: 'eval_forwarder_traces_total{job="f",agent="a",outcome="eligible"}', values: 0+50x60}
      - {series: 'eval_forwarder_traces_total{job="f",agent="a",outcome="no_response"}', values: 0+0x48 5+5x11}
      - {series: 'eval_forwarder_unanswered_share{job="f",agent="a"}', values: 0.01+0x48 0.04+0x11}
      - {series: 'eval_forwarder_traces_total{job="f",agent="steady",outcome="eligible"}', values: 0+20x60}
      - {series: 'eval_forwarder_traces_total{job="f",agent="new",outcome="eligible"}', values: _x48 5+5x11}
      - {series: 'eval_forwarder_traces_total{job="f",agent="new",outcome="truncated"}', values: _x48 5+5x11}
      - {series: 'eval_forwarder_refused_share{job="f",agent="new"}', values: _x48 0.5+0x11}
    promql_expr_test:
      - expr: *firing
        eval_time: 290m
        exp_samples:
          - {labels: '{alertname="EvalForwarderUnansweredJump",agent="a"}', value: 1}
          - {labels: '{alertname="EvalForwarderRefusedJump",agent="new"}', value: 1}

  - name: Only a target that was a forwarder is reported as down
    interval: 5m
    input_series:
      - {series: 'up{job="f",instance="1"}', values: 1 1 0+0x6}
      - {series: 'eval_forwarder_open_traces{job="f",instance="1"}', values: 0 0 stale}
      - {series: 'up{job="other",instance="2"}', values: 0+0x8}
    promql_expr_test:
      - expr: *firing_by_job
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="EvalForwarderDown",job="f"}', value: 1}

  - name: Lasting trouble and any loss fire, and a passing failure does not
    interval: 1m
    input_series:
      - {series: 'eval_forwarder_ledger_up{job="f",instance="1"}', values: 1+0x60}
      - {series: 'eval_forwarder_ledger_up{job="f",instance="2"}', values: 0+0x60}
      - {series: 'eval_forwarder_exports_total{job="f",signal="traces",result="accepted"}', values: 0+9x60}
      - {series: 'eval_forwarder_exports_total{job="f",signal="traces",result="retry"}', values: 0+1x60}
      - {series: 'eval_forwarder_exports_total{job="f",signal="traces",result="invalid"}', values: 0+0x50 1+0x9}
      - {series: 'eval_forwarder_deliveries_total{job="f",result="rejected"}', values: _x50 1+0x10}
      - {series: 'eval_forwarder_deliveries_total{job="g",result="dropped"}', values: 5+0x60}
      - {series: 'eval_forwarder_relayed_total{job="f",signal="logs",result="dropped"}', values: 0+0x50 1+0x9}
      - {series: 'eval_forwarder_relayed_total{job="g",signal="logs",result="retry"}', values: 0+1x60}
      - {series: 'eval_forwarder_errors_total{job="f",step="merge"}', values: 0+1x60}
      - {series: 'eval_forwarder_errors_total{job="f",step="publish"}', values: 0+0x50 1+0x9}
    promql_expr_test:
      - expr: *firing
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="EvalForwarderLedgerUnreachable"}', value: 1}
          - {labels: '{alertname="EvalForwarderRefusingExports",result="retry"}', value: 1}
          - {labels: '{alertname="EvalForwarderLosingDeliveries"}', value: 1}
          - {labels: '{alertname="EvalForwarderLosingRelayedExports"}', value: 1}
          - {labels: '{alertname="EvalForwarderStepFailing",step="merge"}', value: 1}
