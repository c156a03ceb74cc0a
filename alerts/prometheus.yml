# Prometheus rules for sume_transport. Name this file under `rule_files:`.
#
# OpenTelemetry exports a series only once it has counted something, so a series starts at 1, and
# increase() misses a process's first failure. Each recording rule therefore takes the whole value
# of a series that began in the last 10 minutes, and the increase of any other. A series began if:
#
#   1. it has no earlier sample, as for a new process that pushes; or
#   2. a scrape of its target has succeeded without it, as after a restart under the same address.
#
# Processes that push must each have their own `service.instance.id`.

groups:
  - name: sume_transport
    rules:
      - record: instance:sume_submits:increase10m
        expr: |
          (last_over_time(sume_submits_total[10m])
            unless last_over_time(sume_submits_total[1h] offset 10m))
          or (sume_submits_total and count_over_time(sume_submits_total[10m])
            < on (job, instance) group_left max by (job, instance) (sum_over_time(up[10m])))
          or increase(sume_submits_total[10m])

      - record: instance:sume_jobs:increase10m
        expr: |
          (last_over_time(sume_jobs_total[10m])
            unless last_over_time(sume_jobs_total[1h] offset 10m))
          or (sume_jobs_total and count_over_time(sume_jobs_total[10m])
            < on (job, instance) group_left max by (job, instance) (sum_over_time(up[10m])))
          or increase(sume_jobs_total[10m])

      - record: instance:sume_journal_errors:increase10m
        expr: |
          (last_over_time(sume_journal_errors_total[10m])
            unless last_over_time(sume_journal_errors_total[1h] offset 10m))
          or (sume_journal_errors_total and count_over_time(sume_journal_errors_total[10m])
            < on (job, instance) group_left max by (job, instance) (sum_over_time(up[10m])))
          or increase(sume_journal_errors_total[10m])

      - record: instance:sume_webhooks:increase10m
        expr: |
          (last_over_time(sume_webhooks_total[10m])
            unless last_over_time(sume_webhooks_total[1h] offset 10m))
          or (sume_webhooks_total and count_over_time(sume_webhooks_total[10m])
            < on (job, instance) group_left max by (job, instance) (sum_over_time(up[10m])))
          or increase(sume_webhooks_total[10m])

      - alert: SumeBalanceEmpty
        expr: |
          sum by (job) (
            instance:sume_submits:increase10m{sume_error_action="top_up"}
            or instance:sume_jobs:increase10m{sume_error_category="quota"}
          ) > 0
        labels:
          severity: critical
        annotations:
          summary: Sume is refusing work for lack of funds.
          description: Top up the account, or raise the API key's spend limit.

      - alert: SumeJobsFailing
        expr: |
          sum by (job, sume_model) (instance:sume_jobs:increase10m{sume_job_status="failed"})
            / sum by (job, sume_model) (instance:sume_jobs:increase10m) > 0.2
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.sume_model }}'s jobs have failed."
          description: The failed spans have the request id, and the next step in sume.error.action.

      - alert: SumeJournalSick
        expr: sum by (job, sume_journal_cause) (instance:sume_journal_errors:increase10m) > 0
        labels:
          severity: critical
        annotations:
          summary: "Calls cannot use the journal ({{ $labels.sume_journal_cause }})."
          description: A submit that meets this raises JournalError, which says why, and buys nothing.

      - alert: SumeWebhooksRefused
        expr: |
          sum by (job, sume_webhook_outcome) (
            instance:sume_webhooks:increase10m{sume_webhook_outcome=~"unsigned|bad_.*"}
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: "Webhooks are being refused ({{ $labels.sume_webhook_outcome }})."
          description: Check the secret, the clock, and that the raw body and headers reach read_webhook.
