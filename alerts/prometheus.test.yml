# promtool test rules alerts/prometheus.test.yml
#
# There is one sample a minute. `_` is a minute with none, and `stale` is what Prometheus writes
# when a scrape no longer has a series.

rule_files: [prometheus.yml]

tests:
  - name: A process that pushes once and exits fires each alert with its first failure
    interval: 1m
    input_series:
      - series: sume_submits_total{job="shop", instance="a", sume_model="kling-4", sume_submit_outcome="refused", sume_error_action="top_up"}
        values: _x20 1
      - series: sume_jobs_total{job="shop", instance="a", sume_model="kling-4", sume_job_status="failed", sume_error_category="internal"}
        values: _x20 1
      - series: sume_journal_errors_total{job="shop", instance="a", sume_journal_cause="timeout"}
        values: _x20 1
      - series: sume_webhooks_total{job="shop", instance="a", sume_webhook_outcome="bad_signature"}
        values: _x20 1
    alert_rule_test:
      - eval_time: 20m
        alertname: SumeBalanceEmpty
        exp_alerts: &balance_empty
          - exp_labels: {job: shop, severity: critical}
            exp_annotations:
              summary: Sume is refusing work for lack of funds.
              description: Top up the account, or raise the API key's spend limit.
      - eval_time: 20m
        alertname: SumeJobsFailing
        exp_alerts:
          - exp_labels: {job: shop, sume_model: kling-4, severity: warning}
            exp_annotations:
              summary: 100% of kling-4's jobs have failed.
              description: The failed spans have the request id, and the next step in sume.error.action.
    promql_expr_test:
      - eval_time: 29m
        expr: &firing count by (alertname) (ALERTS)
        exp_samples: &all_four
          - {labels: '{alertname="SumeBalanceEmpty"}', value: 1}
          - {labels: '{alertname="SumeJobsFailing"}', value: 1}
          - {labels: '{alertname="SumeJournalSick"}', value: 1}
          - {labels: '{alertname="SumeWebhooksRefused"}', value: 1}
      - {eval_time: 31m, expr: *firing, exp_samples: []}

  - name: A scraped process restarts, and its first failure brings each series back at its old value
    interval: 1m
    input_series:
      - series: up{job="shop", instance="a"}
        values: 1x19 0 1x30
      - series: sume_submits_total{job="shop", instance="a", sume_model="kling-4", sume_submit_outcome="refused", sume_error_action="top_up"}
        values: &restarted 1x19 stale _ _ 1x27
      - series: sume_jobs_total{job="shop", instance="a", sume_model="kling-4", sume_job_status="failed", sume_error_category="internal"}
        values: *restarted
      - series: sume_journal_errors_total{job="shop", instance="a", sume_journal_cause="timeout"}
        values: *restarted
      - series: sume_webhooks_total{job="shop", instance="a", sume_webhook_outcome="unsigned"}
        values: *restarted
    promql_expr_test:
      - {eval_time: 22m, expr: *firing, exp_samples: []}
      - {eval_time: 23m, expr: *firing, exp_samples: *all_four}
      - {eval_time: 35m, expr: *firing, exp_samples: []}

  - name: A later failure fires, and an old one does not fire again after scrapes have failed
    interval: 1m
    input_series:
      - series: up{job="shop", instance="a"}
        values: 1x19 0x14 1x30
      - series: sume_submits_total{job="shop", instance="a", sume_model="kling-4", sume_submit_outcome="refused", sume_error_action="top_up"}
        values: &unreachable 3x19 stale _x14 3x14 4x15
      - series: sume_jobs_total{job="shop", instance="a", sume_model="kling-4", sume_job_status="failed", sume_error_category="internal"}
        values: *unreachable
      - series: sume_journal_errors_total{job="shop", instance="a", sume_journal_cause="unavailable"}
        values: *unreachable
      - series: sume_webhooks_total{job="shop", instance="a", sume_webhook_outcome="bad_timestamp"}
        values: *unreachable
    promql_expr_test:
      - {eval_time: 36m, expr: *firing, exp_samples: []}
      - {eval_time: 49m, expr: *firing, exp_samples: []}
      - {eval_time: 50m, expr: *firing, exp_samples: *all_four}

  - name: A job that fails for lack of funds is an empty balance too
    interval: 1m
    input_series:
      - series: sume_jobs_total{job="shop", instance="a", sume_model="kling-4", sume_job_status="failed", sume_error_category="quota"}
        values: _x20 1
    alert_rule_test:
      - {eval_time: 20m, alertname: SumeBalanceEmpty, exp_alerts: *balance_empty}

  - name: In a busy service, only the model that fails often fires
    interval: 1m
    input_series:
      - series: sume_jobs_total{job="shop", instance="a", sume_model="kling-4", sume_job_status="completed", sume_error_category="none"}
        values: 9+9x30
      - series: sume_jobs_total{job="shop", instance="a", sume_model="kling-4", sume_job_status="failed", sume_error_category="validation"}
        values: 1+1x30
      - series: sume_jobs_total{job="shop", instance="a", sume_model="veo-4", sume_job_status="completed", sume_error_category="none"}
        values: 1+1x30
      - series: sume_jobs_total{job="shop", instance="b", sume_model="veo-4", sume_job_status="failed", sume_error_category="internal"}
        values: 1+1x30
      - series: sume_submits_total{job="shop", instance="a", sume_model="veo-4", sume_submit_outcome="refused", sume_error_action="fix_input"}
        values: 1+1x30
      - series: sume_webhooks_total{job="shop", instance="a", sume_webhook_outcome="accepted"}
        values: 12+12x30
    promql_expr_test:
      - eval_time: 30m
        expr: count by (alertname, sume_model) (ALERTS)
        exp_samples:
          - {labels: '{alertname="SumeJobsFailing", sume_model="veo-4"}', value: 1}
