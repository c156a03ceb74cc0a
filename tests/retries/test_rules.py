"""The figures and words of the retry rules, which a whole call shows only roughly."""

import pytest

from sume_transport._retries.rules import RetryBudget, delay, judge, reason_for
from sume_transport._sume.replies import Lost, Reply
from sume_transport._sume.routes import Route


def reply(status, **error):
    return Reply(Route("submit", True), status, {}, {"error": error} if error else None)


@pytest.mark.parametrize(
    ("retries", "shortest", "longest"),
    [(0, 0.25, 0.5), (1, 0.5, 1), (2, 1, 2), (6, 15, 30), (10_000, 15, 30)],
)
def test_backoff_doubles_up_to_thirty_seconds(retries, shortest, longest):
    assert [delay(retries, None, 600, chance) for chance in (0, 1)] == [shortest, longest]


@pytest.mark.parametrize(("left", "longest"), [(100, 14), (14, 12), (10, 10), (9.9, None)])
def test_jitter_uses_at_most_half_of_the_time_that_a_hint_leaves(left, longest):
    assert delay(4, 10, left, 1) == longest


def test_the_budget_holds_forty_retries_and_no_more():
    budget = RetryBudget()
    budget.earn(100)
    assert [budget.spend() for _ in range(41)] == [True] * 40 + [False]
    budget.earn(2)
    assert [budget.spend() for _ in range(3)] == [True, True, False]
    budget.earn(100)
    assert sum(budget.spend() for _ in range(100)) == 40


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        (Lost(TimeoutError(), sent=True), "TimeoutError"),
        (reply(429), "rate_limited"),
        (reply(400, code="concurrency_limit_reached"), "queue_full"),
        (reply(503, code="overloaded"), "overloaded"),
        (reply(503, code="whatever_a_server_says"), "http_503"),
        (reply(502), "http_502"),
    ],
)
def test_the_reason_for_a_retry_is_one_of_few_words(result, reason):
    assert reason_for(result, judge(result, paid=True, key_used=False)) == reason


@pytest.mark.parametrize(
    ("result", "retried", "outcome_unknown"),
    [
        (reply(502, code="provider_submission_failed"), False, True),
        (reply(502, code="provider_submission_failed", retryable=True), True, False),
        (reply(500, retryable=False), False, True),
        (reply(400), False, False),
        (reply(200), False, True),
        (reply(302), False, False),
    ],
)
def test_an_answer_may_be_final_and_still_leave_a_job_in_doubt(result, retried, outcome_unknown):
    verdict = judge(result, paid=True, key_used=False)
    assert (bool(verdict.retry), verdict.outcome_unknown) == (retried, outcome_unknown)
