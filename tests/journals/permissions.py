"""What a Redis user must be allowed, by the manual of today and of 0.2.0."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def permissions_in(page):
    [rules] = re.findall(r"ACL SETUSER sume on >password (.*)", (ROOT / page).read_text())
    return rules


ACL = permissions_in("docs/maintainers/stores.md")
NOTHING_DANGEROUS = permissions_in("docs/deployment.md")
ACL_OF_0_2 = (
    "~sume:* resetchannels &sume:* +eval +evalsha +script|load +info +select +ping +subscribe"
    " +pubsub|numsub +scan +get +set +del +hmget +hset +persist +pttl +zadd +zrem +zrangebylex"
    " +zrandmember"
)
