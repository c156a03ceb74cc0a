"""The layout of a journal in Redis, and the Lua that reads and writes it atomically.

sume:format        the format's number
sume:record:<id>   a hash: the record's JSON, its revision, and where it is indexed
sume:open:<label>  an index of the records with this label
sume:job:<job id>  an index of the records of this job
sume:owner:<name>  a channel, to which that owner subscribes while it lives

An index is a sorted set of entries, `owner|created|id`, in lexicographic order. Records expire by
themselves. An index outlives its records, and loses a stale entry whenever one is looked at.
"""

from ._protocol import FORMAT, Record

CHANNEL = "sume:owner:"
RECORD = "sume:record:"

_NO_OWNER = "-"  # sorts before every owner's name, and nobody subscribes to it


def entry(record: Record) -> str:
    return f"{record.owner or _NO_OWNER}|{record.created:020.6f}|{record.id}"


_PRELUDE = f"""
local FORMAT, RECORD, CHANNEL = '{FORMAT}', '{RECORD}', '{CHANNEL}'
local INDEXES = {{label = 'sume:open:', job = 'sume:job:'}}

local format = redis.call('GET', 'sume:format')
if format and format ~= FORMAT then
  return redis.error_reply('ERR it has format ' .. format .. ', and this version of '
    .. 'sume_transport reads format ' .. FORMAT .. '. Upgrade sume_transport')
end

local function subscribers(owner)
  return redis.call('PUBSUB', 'NUMSUB', CHANNEL .. owner)[2]
end

-- The JSON of an entry's record. If that has expired, its id may since have been used again.
local function follow(field, value, entry)
  local key = RECORD .. entry:match('^[^|]*|[^|]*|(.*)')
  local stored = redis.call('HMGET', key, 'json', 'entry', field)
  if stored[2] == entry and stored[3] == value then return stored[1] end
  redis.call('ZREM', INDEXES[field] .. value, entry)
end

-- The JSON and owner of the index's first record, among the owners that sort after this one.
local function first(field, value, after)
  local start = after == '' and '-' or '(' .. after .. '}}'  -- the character that follows |
  while true do
    local entry = redis.call('ZRANGEBYLEX', INDEXES[field] .. value, start, '+', 'LIMIT', 0, 1)[1]
    if not entry then return nil end
    local json = follow(field, value, entry)
    if json then return json, entry:match('^[^|]*') end
  end
end
"""

# Revisions come with a prefix, so that '' can stand for no record.
SWAP = f"""{_PRELUDE}
local attempt, id, old, new, json, lifetime, entry, label, job = unpack(ARGV)
local key = RECORD .. id

local revision = redis.call('HGET', key, 'revision') or ''
if revision ~= old then
  return attempt == 'resent' and revision == new  -- the first attempt won, and its reply was lost
end

-- The first write is one that a full Redis refuses: after any other, it would let the rest pass.
if new ~= '' then redis.call('SET', 'sume:format', FORMAT) end

for field, prefix in pairs(INDEXES) do
  local stored = redis.call('HMGET', key, field, 'entry')
  if stored[1] then redis.call('ZREM', prefix .. stored[1], stored[2]) end
end
redis.call('DEL', key)
if new == '' then return true end

redis.call('HSET', key, 'json', json, 'revision', new, 'entry', entry)
redis.call('PEXPIRE', key, lifetime)
for field, value in pairs({{label = label, job = job}}) do
  if value ~= '' then
    local index = INDEXES[field] .. value
    -- Checking three entries for each new one keeps stale ones few in an index that never rests.
    for _, other in ipairs(redis.call('ZRANDMEMBER', index, 3)) do follow(field, value, other) end
    redis.call('HSET', key, field, value)
    redis.call('ZADD', index, 0, entry)
    if redis.call('PTTL', index) < tonumber(lifetime) then
      redis.call('PEXPIRE', index, lifetime)
    end
  end
end
return true
"""

GET = f"""{_PRELUDE}
return redis.call('HGET', RECORD .. ARGV[2], 'json')
"""

FIND = f"""{_PRELUDE}
return (first('job', ARGV[2], ''))
"""

# One lookup for each owner, however many records the living ones hold.
UNATTENDED = f"""{_PRELUDE}
local label, owner, json = ARGV[2], ARGV[3]
repeat
  json, owner = first('label', label, owner)
until not json or subscribers(owner) == 0
return json
"""

PAGE = f"""{_PRELUDE}
local cursor, keys = unpack(redis.call('SCAN', ARGV[2], 'MATCH', RECORD .. '*', 'COUNT', 500))
local page = {{}}
for _, key in ipairs(keys) do page[#page + 1] = redis.call('HGET', key, 'json') or nil end
return {{cursor, page}}
"""

PRESENCE = f"""{_PRELUDE}
local uptime = redis.call('INFO', 'server'):match('uptime_in_seconds:(-?%d+)')
return {{subscribers(ARGV[2]), tonumber(uptime)}}
"""
