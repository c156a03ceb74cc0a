"""The layout of a journal in SQLite, and the SQL that serves a batch. It needs 3.31, with JSON1.

sqlite3 releases the GIL at every statement and row, and a busy event loop takes up to 5 ms to give
it back. So each statement takes its batch as a JSON array, and gives one row of JSON arrays.
CROSS JOIN fixes the order of the loops: for each item of the batch, one search of an index.
"""

from ._records import FORMAT

APPLICATION_ID = int.from_bytes(b"SUME")

SCHEMA = (
    """CREATE TABLE records (
        id TEXT PRIMARY KEY, revision TEXT NOT NULL, label TEXT, owner TEXT NOT NULL, job_id TEXT,
        created REAL NOT NULL, expires REAL NOT NULL, record TEXT NOT NULL
    )""",
    "CREATE INDEX by_label ON records (label, owner, created) WHERE label IS NOT NULL",
    "CREATE INDEX by_job ON records (job_id) WHERE job_id IS NOT NULL",
    "CREATE INDEX by_expiry ON records (expires)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)

# For each connection; none of it reaches the file. The trigger serves as a stored procedure: a
# batch is then one statement, and the write lock is never held while we wait for the GIL.
SET_UP = """
PRAGMA fullfsync = ON;  -- on macOS, a plain fsync stops at the drive's cache
PRAGMA temp_store = MEMORY;

CREATE TEMP TABLE winners (position, id, columns);
CREATE TEMP VIEW batch (swaps, now, purge_limit) AS SELECT NULL, NULL, NULL;

-- A swap is [id, old revision, the new record's other columns], with null for no record.
CREATE TEMP TRIGGER swap_all INSTEAD OF INSERT ON batch BEGIN
    DELETE FROM winners;
    INSERT INTO winners
        SELECT key, json_extract(value, '$[0]'), json_extract(value, '$[2]')
        FROM json_each(new.swaps)
        WHERE json_extract(value, '$[1]') IS (
            SELECT CAST(revision AS TEXT) FROM records WHERE id = json_extract(value, '$[0]')
        );
    DELETE FROM records WHERE id IN (SELECT id FROM winners);
    DELETE FROM records WHERE rowid IN (
        SELECT rowid FROM records WHERE expires <= new.now LIMIT new.purge_limit
    );
    INSERT INTO records
        SELECT id, json_extract(columns, '$[0]'), json_extract(columns, '$[1]'),
            json_extract(columns, '$[2]'), json_extract(columns, '$[3]'),
            json_extract(columns, '$[4]'), json_extract(columns, '$[5]'),
            json_extract(columns, '$[6]')
        FROM winners WHERE columns IS NOT NULL;
END;
"""
SWAP_ALL = "INSERT INTO batch VALUES (?, ?, ?)"
WINNERS = "SELECT json_group_array(position) FROM winners"

# Damage can leave a value of any type in any column, and JSON cannot hold a blob.
_ROW = """json_array(
    ifnull(CAST(records.id AS TEXT), ''), CAST(revision AS TEXT), CAST(record AS TEXT)
)"""

# The rows of some ids, the rows of some jobs, and the owners of some labels. It steps from each
# owner straight to the next, however many records they hold.
LOOK_UP = f"""
WITH RECURSIVE owners (position, label, owner) AS (
    SELECT key, value, (SELECT min(owner) FROM records WHERE label = value) FROM json_each(:labels)
    UNION ALL
    SELECT position, label, (
        SELECT min(owner) FROM records WHERE label = owners.label AND owner > owners.owner
    )
    FROM owners WHERE owner IS NOT NULL
)
SELECT
    (SELECT json_group_array({_ROW}) FROM json_each(:ids) CROSS JOIN records ON records.id = value),
    (SELECT json_group_array({_ROW}) FROM json_each(:jobs) CROSS JOIN records ON job_id = value),
    (SELECT json_group_array(json_array(position, owner)) FROM owners WHERE typeof(owner) = 'text')
"""

# A search is [position of its question, label, owner, since, now].
ORPHANS = f"""
SELECT json_group_array(json_array(json_extract(value, '$[0]'), {_ROW}))
FROM json_each(:searches) CROSS JOIN records ON records.rowid IN (
    SELECT rowid FROM records
    WHERE label = json_extract(value, '$[1]')
        AND owner = json_extract(value, '$[2]')
        AND expires > json_extract(value, '$[4]')
        AND CASE WHEN json_valid(CAST(record AS TEXT))  -- if not, it is judged when it is parsed
            THEN json_extract(CAST(record AS TEXT), '$.updated') < json_extract(value, '$[3]')
        END IS NOT 1
    ORDER BY created LIMIT :limit
)
"""

# The rows that follow an id, and the last of their ids. Unlike a rowid, an id survives a swap.
PAGE = f"""
SELECT json_group_array({_ROW}), max(id)
FROM (
    SELECT * FROM records WHERE id > CAST(? AS TEXT) AND typeof(id) = 'text' ORDER BY id LIMIT 2000
) AS records
"""
