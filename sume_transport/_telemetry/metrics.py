"""What we count.

Each new value of an attribute is a new series, which a backend keeps and bills for. So every value
here comes from a short list, or from a set that stops growing. A metric always has the same
attributes, with "none" where one does not apply, since Prometheus expects that.
"""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, Literal

from .._redaction.text import redact_text
from .._sume.advice import BY_CATEGORY, Action
from .._sume.replies import JobView
from .._version import VERSION
from .shield import Shield

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider

SCOPE = "sume_transport"
MOST_MODELS = 100  # that get a series of their own
MOST_UNPROVEN_MODELS = 20  # after so many, only a model that has had a job gets one

SubmitOutcome = Literal["bought", "replayed", "refused", "unanswered"]
JournalCause = Literal["unavailable", "timeout", "damaged"]
Refusal = Literal["unsigned", "bad_signature", "bad_timestamp", "bad_body"]
WebhookOutcome = Literal["accepted", "redelivered", "ignored", "early", "unknown_job"] | Refusal

_MODEL = re.compile(r"\w[\w./:@+-]{0,79}", re.ASCII)
_REQUEST_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_JOB_BUCKETS = (1, 2.5, 5, 10, 20, 30, 60, 120, 180, 300, 600, 1200, 1800, 3600)


class Metrics:
    """The instruments of one provider. None stands for the global one."""

    def __init__(self, meters: "MeterProvider | None") -> None:
        from opentelemetry import metrics  # slow to import

        self._meters = meters
        self._api = getattr(metrics, "_internal", None)
        self._models: set[str] = set()
        metering = Shield(metrics if meters is None else meters, metrics.NoOpMeterProvider())
        meter = Shield(metering.get_meter(SCOPE, VERSION), metrics.NoOpMeter(SCOPE))

        def counter(name: str, unit: str, description: str) -> Shield:
            real = meter.create_counter(name, unit, description)
            return Shield(real, metrics.NoOpCounter(name))

        def histogram(name: str, buckets: tuple[float, ...], description: str) -> Shield:
            try:
                advice = {"explicit_bucket_boundaries_advisory": buckets}
                real = meter.real.create_histogram(name, "s", description, **advice)
            except Exception:  # a meter that was written for an older API takes no buckets
                real = meter.create_histogram(name, "s", description)
            return Shield(real, metrics.NoOpHistogram(name))

        self.request_duration = histogram(
            "http.client.request.duration", _REQUEST_BUCKETS, "Duration of HTTP client requests."
        )
        self.retries = counter("sume.retries", "{retry}", "Requests sent again.")
        self.waited = counter("sume.wait.time", "s", "Time spent waiting to send.")
        self.takeovers = counter("sume.takeovers", "{key}", "Open keys taken over.")
        self._submits = counter("sume.submits", "{submit}", "Submits, by what they came to.")
        self._jobs = counter("sume.jobs", "{job}", "Jobs that have ended, once for a journal.")
        self._job_duration = histogram(
            "sume.job.duration", _JOB_BUCKETS, "Time that jobs were queued, and that they ran."
        )
        self._failures = counter("sume.job.failures", "{job}", "Jobs seen to fail.")
        self._cost = counter("sume.cost", "USD", "Cost of the jobs seen to complete.")
        self._journal_errors = counter(
            "sume.journal.errors", "{call}", "Calls that met trouble with the journal."
        )
        self._webhooks = counter("sume.webhooks", "{delivery}", "Webhook deliveries.")

    @property
    def are_collected(self) -> bool:
        """False until the application has set up an SDK, which it may do at any time."""
        # With no provider set, the public function searches the environment at each call.
        return self._meters is not None or getattr(self._api, "_METER_PROVIDER", "?") is not None

    def submit_ended(
        self, model: str | None, outcome: SubmitOutcome, action: Action | None
    ) -> None:
        facts = {
            "sume.model": self._label(model, has_job=outcome in ("bought", "replayed")),
            "sume.submit.outcome": outcome,
            "sume.error.action": action or "none",
        }
        self._submits.add(1, facts)

    def job_ended(self, model: str | None, job: JobView) -> None:
        facts = {
            "sume.model": self._label(model),
            "sume.job_status": job.status,
            "sume.error.category": _category(job) if job.failed else "none",
        }
        self._jobs.add(1, facts)

    def job_took(self, model: str | None, phases: Mapping[str, float]) -> None:
        for phase, seconds in phases.items():
            facts = {"sume.model": self._label(model), "sume.job.phase": phase}
            self._job_duration.record(seconds, facts)

    def job_cost(self, model: str | None, usd: Decimal) -> None:
        self._cost.add(float(usd), {"sume.model": self._label(model)})

    def failure_seen(self, job: JobView) -> None:
        facts = {"sume.error.category": _category(job), "sume.error.action": job.action}
        self._failures.add(1, facts)

    def journal_failed(self, cause: JournalCause) -> None:
        self._journal_errors.add(1, {"sume.journal.cause": cause})

    def webhook_read(self, outcome: WebhookOutcome) -> None:
        self._webhooks.add(1, {"sume.webhook.outcome": outcome})

    def _label(self, model: str | None, *, has_job: bool = True) -> str:
        """A request may name anything, so made-up models must leave room for the real ones."""
        if model is None:
            return "none"
        room = MOST_MODELS if has_job else MOST_UNPROVEN_MODELS
        if model not in self._models and len(self._models) < room and is_a_models_name(model):
            self._models.add(model)
        return model if model in self._models else "other"


def is_a_models_name(text: str) -> bool:
    """Not a prompt, a link or a key that was put in the wrong field."""
    return bool(_MODEL.fullmatch(text)) and "://" not in text and redact_text(text) == text


def _category(job: JobView) -> str:
    category = str(job.error.get("category"))
    return category if category in BY_CATEGORY else "other"
