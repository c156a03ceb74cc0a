"""What a Redis user must be allowed, by the manual of today and of 0.2.0."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]

ACL, NOTHING_DANGEROUS = re.findall(
    r"ACL SETUSER sume on >password (.*)", (ROOT / "docs/deployment.md").read_text()
)
ACL_OF_0_2 = (
    "~sume:* resetchannels &sume:* +eval +evalsha +script|load +info +select +ping +subscribe"
    " +pubsub|numsub +scan +get +set +del +hmget +hset +persist +pttl +zadd +zrem +zrangebylex"
    " +zrandmember"
)
