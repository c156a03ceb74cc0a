"""What a Redis user must be allowed, by the manual of today and of 0.1.0."""

import re

from ..support import ROOT

[ACL] = re.findall(r"ACL SETUSER sume on >password (.*)", (ROOT / "docs/deployment.md").read_text())
ACL_OF_0_1 = (
    "~sume:* &sume:* +eval +info +select +ping +subscribe +pubsub|numsub +scan +get +set +del"
    " +hget +hmget +hset +pexpire +pttl +zadd +zrem +zrangebylex +zrandmember"
)
