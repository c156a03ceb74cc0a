"""Format 1, as it is on users' disks. Never edit it: a new format gets a file of its own."""

RECORD_1 = """{"id": "id1", "key": "key1", "state": "waiting", "fingerprint": "f1",
    "origin": "https://api.sume.com", "route": "/v1/video-router/generate", "machine": "m1",
    "created": 1.5, "updated": 2.5, "expires": 99999999999.0, "revision": "r1", "label": "l1",
    "owner": "00000000000000a", "job_id": "job_1", "request_id": "req_1", "operation": "order-42",
    "generation": 2, "trace": "t1"}"""
JOURNAL_1 = f"""
    CREATE TABLE records (
        id TEXT PRIMARY KEY, revision TEXT NOT NULL, label TEXT, owner TEXT NOT NULL, job_id TEXT,
        created REAL NOT NULL, expires REAL NOT NULL, record TEXT NOT NULL
    );
    CREATE INDEX by_label ON records (label, owner, created) WHERE label IS NOT NULL;
    CREATE INDEX by_job ON records (job_id) WHERE job_id IS NOT NULL;
    CREATE INDEX by_expiry ON records (expires);
    PRAGMA application_id = 1398099269;
    PRAGMA user_version = 1;
    PRAGMA journal_mode = WAL;
    INSERT INTO records VALUES
        ('id1', 'r1', 'l1', '00000000000000a', 'job_1', 1.5, 99999999999.0, '{RECORD_1}');
"""
