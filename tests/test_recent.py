"""The two mappings that forget."""

from sume_transport._recent import Expiring, Recent


def test_in_and_get_agree_on_when_an_entry_has_expired():
    now = 0
    links = Expiring(lambda: now)
    links.put("link", "value", 10)
    now = 9.9
    assert ("link" in links, links.get("link")) == (True, "value")
    now = 10
    assert ("link" in links, links.get("link")) == (False, None)


def test_the_entry_that_was_ensured_longest_ago_is_the_one_to_go():
    recent = Recent(2)
    for key in "abac":
        recent.add(key)
    assert [key for key in "abc" if key in recent] == ["a", "c"]
