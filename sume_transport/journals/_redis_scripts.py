"""The layout of a journal in Redis, and the Lua that reads and writes it atomically.

sume:format        the format's number
sume:record:<id>   a hash: the record's JSON, its revision, and where it is indexed
sume:open:<label>  an index of the records with this label
sume:job:<job id>  an index of the records of this job
sume:deadlines     an index of all records, by when they expire on the server's clock
sume:owners        those who have had a labelled record, scored by its deadline
sume:migration     how far the search for keys with a TTL has come
sume:primary       which server was last promoted, and when we first saw that
sume:owner:<name>  a channel, to which that owner subscribes while it lives

An index is a sorted set in lexicographic order. Its entries are `owner|created|id`, or among the
deadlines `milliseconds|id`.

No key has a TTL, so no volatile-* policy can evict one: each batch of swaps purges some expired
records instead. Version 0.1.0 sets TTLs, and may still be running, so each batch also searches a
little further for such keys. The scripts need no command but those that 0.1.0 was allowed.

Each script takes one JSON document, and gives one.
"""

from ._records import FORMAT
from ._store import NO_OWNER

CHANNEL = "sume:owner:"
REFUSED = "SUME "  # starts an error that a script has worded in full

_PRELUDE = f"""
local FORMAT, CHANNEL, NO_OWNER, REFUSED = '{FORMAT}', '{CHANNEL}', '{NO_OWNER}', '{REFUSED}'
"""
_PRELUDE += """
local RECORD, DEADLINES, OWNERS = 'sume:record:', 'sume:deadlines', 'sume:owners'
local INDEXES = {label = 'sume:open:', job = 'sume:job:'}
local request, resent = cjson.decode(ARGV[1]), ARGV[2] == 'resent'

local server = redis.call('INFO', 'server')
if server:find('_mode:cluster', 1, true) then
  return redis.error_reply(REFUSED .. 'is a Cluster node, and Cluster is not supported. Point '
    .. 'journal= or SUME_TRANSPORT_JOURNAL at one server, or at Sentinels.')
end
local format = redis.call('GET', 'sume:format')
if format and format ~= FORMAT then
  return redis.error_reply(REFUSED .. 'has format ' .. format .. ', and this version of '
    .. 'sume_transport reads format ' .. FORMAT .. '. Upgrade sume_transport.')
end

local function info(section, name)
  local _, last = section:find('\\n' .. name .. ':', 1, true)
  return section:match('[^\\r]*', last + 1)
end

local now = math.floor(info(server, 'server_time_usec') / 1000)
local due = string.format('%016d', now)  -- the deadlines that have passed sort before this

-- Fields of a record's hash. A key of another type has none.
local function fields(id, ...)
  return redis.pcall('HMGET', RECORD .. id, ...)
end

-- A stored revision has a prefix, so that '' can stand for no record.
local function row(id)
  local stored = fields(id, 'revision', 'json')
  return {id, (stored[1] or ''):sub(2), stored[2] or ''}
end

local function entries(index, from, to, count)
  return redis.call('ZRANGEBYLEX', index, from, to, 'LIMIT', 0, count)
end

local function remove(id)
  local entry, label, job, deadline = unpack(fields(id, 'entry', 'label', 'job', 'deadline'))
  if entry and label then redis.call('ZREM', INDEXES.label .. label, entry) end
  if entry and job then redis.call('ZREM', INDEXES.job .. job, entry) end
  if deadline then redis.call('ZREM', DEADLINES, deadline) end
  redis.call('DEL', RECORD .. id)
end

-- The row of an index's entry. If 0.1.0 let the record expire, its id may have been used again.
local function follow(field, value, entry)
  local id = entry:match('^[^|]*|[^|]*|(.*)') or ''
  local stored = fields(id, 'entry', field, 'deadline')
  if stored[1] ~= entry or stored[2] ~= value then
    redis.call('ZREM', INDEXES[field] .. value, entry)
  elseif stored[3] and stored[3] < due then
    remove(id)  -- so that a backlog of expired records slows one claim, and not each
  else
    return row(id)
  end
end

local function subscribed(owner)
  return redis.call('PUBSUB', 'NUMSUB', CHANNEL .. owner)[2] > 0
end

-- Seconds since this server started, and since it took over from another, if it ever did.
local function ages()
  local replication = redis.call('INFO', 'replication')
  local ages = {started = tonumber(info(server, 'uptime_in_seconds'))}
  if info(replication, 'second_repl_offset') == '-1' then return ages end
  local history = info(replication, 'master_replid')
  local noted, since = (redis.call('GET', 'sume:primary') or ''):match('(%x+) (%d+)')
  if noted ~= history then
    since = now
    redis.pcall('SET', 'sume:primary', string.format('%s %d', history, now))
  end
  ages.promoted = (now - since) / 1000
  return ages
end
"""

LOOK_UP = (
    _PRELUDE
    + """
-- What cannot be read here is judged when it is parsed.
local function too_old(json, question)
  local updated = tonumber(json:match('"updated": ([^,]+)') or '') or math.huge
  local expires = tonumber(json:match('"expires": ([^,]+)') or '') or math.huge
  return updated < question.since or expires <= question.now
end

-- An owner's entries lie between `owner|` and `owner}`, since } is the character that follows |.
local function oldest(question, owner)
  local rows, from = {}, '[' .. owner .. '|'
  local page_size = question.limit
  repeat
    local page = entries(INDEXES.label .. question.label, from, '(' .. owner .. '}', page_size)
    for _, entry in ipairs(page) do
      local found = follow('label', question.label, entry)
      if found and not too_old(found[3], question) then table.insert(rows, found) end
      if #rows == question.limit then return rows end
      from = '(' .. entry
    end
    page_size = 100
  until #page == 0
  return rows
end

local reply = {by_id = {}, by_job = {}, unattended = {}}
for _, id in ipairs(request.ids) do
  if redis.call('PTTL', RECORD .. id) ~= -2 then table.insert(reply.by_id, row(id)) end
end
for _, job in ipairs(request.jobs) do
  for _, entry in ipairs(entries(INDEXES.job .. job, '-', '+', -1)) do
    reply.by_job[#reply.by_job + 1] = follow('job', job, entry)
  end
end
-- It steps from each owner straight to the next, however many records they hold.
for position, question in ipairs(request.orphans) do
  local index = INDEXES.label .. question.label
  local entry = entries(index, '-', '+', 1)[1]
  while entry do
    local owner = entry:match('^[^|]*')
    if not subscribed(owner) then
      for _, found in ipairs(oldest(question, owner)) do
        table.insert(reply.unattended, {position - 1, owner, found})
      end
    end
    entry = entries(index, '(' .. owner .. '}', '+', 1)[1]
  end
end
if #reply.unattended > 0 then reply.ages = ages() end
return cjson.encode(reply)
"""
)

SWAP_ALL = (
    _PRELUDE
    + """
local policy = info(redis.call('INFO', 'memory'), 'maxmemory_policy')
if policy:find('^allkeys') then
  return redis.error_reply(REFUSED .. 'has maxmemory-policy ' .. policy .. ', which can evict an '
    .. 'open key and so buy a job twice. Set it to noeviction or to a volatile-* policy.')
end

local function remove_ttl_of_index(index)
  if redis.call('PTTL', index) < 0 or redis.pcall('PERSIST', index) == 1 then return end
  -- This user may not PERSIST, so write the index anew.
  local all = entries(index, '-', '+', -1)
  redis.call('DEL', index)
  for _, entry in ipairs(all) do redis.call('ZADD', index, 0, entry) end
end

local function add(id, new)
  local key, deadline = RECORD .. id, string.format('%016d|', now + new.lifetime) .. id
  redis.call('HSET', key, 'json', new.json, 'revision', new.revision, 'entry', new.entry,
    'deadline', deadline)
  redis.call('ZADD', DEADLINES, 0, deadline)
  local owner = new.entry:match('^[^|]*')
  if new.label and owner ~= NO_OWNER then
    redis.call('ZADD', OWNERS, 'GT', now + new.lifetime, owner)
  end
  for field, prefix in pairs(INDEXES) do
    if new[field] then
      redis.call('HSET', key, field, new[field])
      redis.call('ZADD', prefix .. new[field], 0, new.entry)
      remove_ttl_of_index(prefix .. new[field])
    end
  end
end

local function purge(limit)
  for _, deadline in ipairs(entries(DEADLINES, '-', '(' .. due, limit)) do
    local id = deadline:match('|(.*)') or ''
    -- Unless 0.1.0 has written the record since.
    if fields(id, 'deadline')[1] == deadline then remove(id) end
    redis.call('ZREM', DEADLINES, deadline)
  end
  local sample = redis.call('ZRANDMEMBER', OWNERS, 3, 'WITHSCORES')
  for at = 1, #sample, 2 do
    if tonumber(sample[at + 1]) < now then redis.call('ZREM', OWNERS, sample[at]) end
  end
end

local function swap(id, old, new)
  local revision = fields(id, 'revision')[1] or ''
  if revision ~= old then
    return resent and revision == (new and new.revision or '')  -- we won, and the reply was lost
  end
  remove(id)
  if new then add(id, new) end
  return true
end

local function migrate_record(id)
  local lifetime = redis.call('PTTL', RECORD .. id)
  if lifetime < 0 then return end
  local json, revision, entry, label, job =
    unpack(fields(id, 'json', 'revision', 'entry', 'label', 'job'))
  if not (json and revision and entry) then return end  -- corrupt, so let it expire
  redis.call('DEL', RECORD .. id)
  add(id, {
    json = json, revision = revision, entry = entry, label = label, job = job, lifetime = lifetime,
  })
end

-- With its TTL gone, an index would keep for ever the entries of records that expired by theirs.
local function migrate_index(field, value)
  local index = INDEXES[field] .. value
  remove_ttl_of_index(index)
  for _, entry in ipairs(redis.pcall('ZRANDMEMBER', index, 3)) do follow(field, value, entry) end
end

-- One step of an endless search. The steps are long until it has been all the way round once.
local function migrate()
  local lap, cursor = (redis.call('GET', 'sume:migration') or 'first 0'):match('(%a+) (%d+)')
  local step = lap == 'first' and 500 or 10
  local next_cursor, keys = unpack(redis.call('SCAN', cursor, 'MATCH', 'sume:*', 'COUNT', step))
  for _, key in ipairs(keys) do
    local kind, name = key:match('^(sume:%a+:)(.*)')
    if kind == RECORD then migrate_record(name) end
    if kind == INDEXES.label then migrate_index('label', name) end
    if kind == INDEXES.job then migrate_index('job', name) end
  end
  if next_cursor == '0' then lap = 'later' end
  redis.call('SET', 'sume:migration', lap .. ' ' .. next_cursor)
  return lap ~= 'first'
end

-- A full Redis judges a script by its first write. It lets a purge through, which makes room;
-- failing that it refuses the SET, and with it the whole batch.
purge(request.purge_limit)
if request.adds then redis.call('SET', 'sume:format', FORMAT) end

local won = {}
for position, each in ipairs(request.swaps) do won[position] = swap(each.id, each.old, each.new) end
ages()  -- so that a promotion is noted when it happens, and not at some later takeover
return cjson.encode({won = won, migrated = migrate()})
"""
)

PAGE = (
    _PRELUDE
    + """
local cursor, keys = unpack(redis.call('SCAN', request, 'MATCH', RECORD .. '*', 'COUNT', 500))
local rows = {}
for position, key in ipairs(keys) do rows[position] = row(key:sub(#RECORD + 1)) end
return cjson.encode({cursor = cursor, rows = rows})
"""
)

ABSENT = (
    _PRELUDE
    + """
local absent = {}
for _, owner in ipairs(request) do
  if not subscribed(owner) then table.insert(absent, owner) end
end
return cjson.encode({absent = absent, ages = ages()})
"""
)

SOME_OWNERS = (
    _PRELUDE
    + """
return cjson.encode(redis.call('ZRANDMEMBER', OWNERS, request))
"""
)
