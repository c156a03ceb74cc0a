import copy
from collections.abc import Mapping
from urllib.parse import urlsplit

import httpx
import pytest

from sume_transport import redact
from sume_transport._redaction.text import MASK, MAX_NESTING

from .planted import KEY, MEDIA_URL, OPAQUE, SECRET, SIGNED_URL

MASKED_KEY = f"sume_live_{MASK}"


def nested(value, depth):
    for _ in range(depth):
        value = {"in": value}
    return value


def test_data_keeps_its_shape_and_the_original_is_unchanged():
    data = {"keys": [KEY, (KEY.encode(), 1.5)], KEY: None, "job": {"id": "job_42"}}
    before = copy.deepcopy(data)
    clean = redact(data)
    assert clean == {
        "keys": [MASKED_KEY, (MASKED_KEY.encode(), 1.5)],
        MASKED_KEY: None,
        "job": {"id": "job_42"},
    }
    assert clean["job"] is data["job"]
    assert data == before


def test_a_named_tuple_keeps_its_names():
    assert redact(urlsplit(SIGNED_URL)).query == f"X-Amz-Expires=900&X-Amz-Signature={MASK}"


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"Authorization": "Bearer abc"}, {"Authorization": f"Bearer {MASK}"}),
        ({"HTTP_X_API_KEY": "abc"}, {"HTTP_X_API_KEY": MASK}),
        ({"x-api-key": ["abc"]}, {"x-api-key": [MASK]}),
        ({"x-api-key": f"{OPAQUE} {KEY}"}, {"x-api-key": MASK}),
        ([(b"x-api-key", b"abc")], [(b"x-api-key", MASK.encode())]),
        (httpx.Headers({"x-api-key": "abc"}), {"x-api-key": MASK}),
    ],
)
def test_a_header_is_secret_by_its_name(headers, expected):
    assert redact(headers) == expected
    assert redact(expected) is expected


def test_an_object_that_shows_a_secret_becomes_text():
    harmless = httpx.URL("https://example.com")
    assert redact([httpx.URL(MEDIA_URL), harmless]) == [f"https://media.sume.com/{MASK}", harmless]


def test_a_cycle_is_cut_only_if_there_is_a_secret():
    cycle = ["job_42"]
    cycle.append(cycle)
    assert redact(cycle) is cycle
    cycle.append(KEY)
    assert redact(cycle) == ["job_42", MASK, MASKED_KEY]


def test_deep_data_is_cut_only_if_there_is_a_secret():
    clean = nested("job_42", 5_000)
    assert redact(clean) is clean
    assert redact(nested(KEY, MAX_NESTING)) == nested(MASKED_KEY, MAX_NESTING)
    assert redact(nested(KEY, 5_000)) == nested(MASK, MAX_NESTING)


def test_a_shared_part_is_visited_once():
    data = [KEY]
    for _ in range(50):
        data = [data, data]
    clean = redact(data)
    for _ in range(50):
        clean = clean[1]
    assert clean == [MASKED_KEY]


class Computed(Mapping):
    """Its values are made on demand, so each can take the address of the one before."""

    def __init__(self, compute):
        self.compute = compute

    def __getitem__(self, key):
        return self.compute(key)

    def __iter__(self):
        return iter(range(3))

    def __len__(self):
        return 3


def test_short_lived_items_are_not_mistaken_for_each_other():
    data = [Computed(lambda key, row=row: [KEY if row == 7 else row, key]) for row in range(20)]
    clean = redact(data)
    assert SECRET not in str([dict(row) for row in clean])
    assert [row[2] for row in clean] == [[MASKED_KEY if n == 7 else n, 2] for n in range(20)]


def test_a_container_that_cannot_be_read_is_masked():
    assert redact(Computed(lambda key: 1 / 0)) == MASK
