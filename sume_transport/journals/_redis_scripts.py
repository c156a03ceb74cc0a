"""The layout of a journal in Redis, and the Lua that reads and writes it atomically.

A journal is two keys. They share a hash tag, and every script declares both, as Cluster requires.
Neither has a TTL, so no volatile-* policy can evict one: each write purges some expired records.

`sume:{journal}:records` is a hash from each record's id to two lines. The first is a JSON array of
the record's revision and its places in the index, and the second is the record. It also has:

    #format     the format's number, or how far the migration from format 1 has come
    #primary    which server was last promoted, and when we first saw that

`sume:{journal}:index` is a sorted set in lexicographic order, so a prefix selects a range of it.
Each entry is a place, a newline, and a record's id. The places are:

    deadline <milliseconds>            every record, by when it expires on the server's clock
    label "<label>" <owner>|<created>  a key that an identical submit may find
    owner <owner>|                     the same keys, if they have an owner
    job "<job id>"                     a key that has a job
    name "<name>"                      a key or a job that has a name
    unfinished                         a key that `pending` lists

`sume:owner:<name>` is a channel, to which that owner subscribes while it lives.

Each script takes one JSON document, and returns one.
"""

from ._store import FORMAT

KEYS = ("sume:{journal}:records", "sume:{journal}:index")
CHANNEL = "sume:owner:"
REFUSED = "SUME "  # starts an error that a script has worded in full

_BASICS = f"""
local FORMAT, CHANNEL, REFUSED = '{FORMAT}', '{CHANNEL}', '{REFUSED}'

local function newer(format)
  return redis.error_reply(REFUSED .. 'has format ' .. format .. ', and this version of '
    .. 'sume_transport reads format ' .. FORMAT .. '. Upgrade sume_transport.')
end
"""

_PRELUDE = (
    _BASICS
    + r"""
local RECORDS, INDEX = KEYS[1], KEYS[2]
local LAST = '\255'  -- sorts after all UTF-8, so it ends the range of a prefix
local request, resent = cjson.decode(ARGV[1]), ARGV[2] == 'resent'

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function deadline(milliseconds)
  return string.format('deadline %016d', milliseconds)
end
local due = deadline(now)  -- the deadlines that have passed sort before this

local function stored(id)
  return redis.call('HMGET', RECORDS, id)[1]
end

local format = stored('#format')
if format and format ~= FORMAT and format ~= 'copying' and format ~= 'copied' then
  return newer(format)
end
-- The migration makes both keys at once, and neither is ever empty afterwards.
if (format and 1 or 0) ~= redis.call('EXISTS', INDEX) then
  return redis.error_reply(REFUSED .. 'has lost one of the keys ' .. RECORDS .. ' and ' .. INDEX
    .. ', so a job could be bought twice. Set maxmemory-policy to noeviction or to a volatile-* '
    .. 'policy. Then restore a backup, or delete the other key to start an empty journal.')
end

-- Records

-- Returns a record's header (its revision, its deadline, and its other places) and its JSON.
-- A damaged header is read as one with no places.
local function read(id)
  local value = stored(id)
  if not value then return end
  local newline = value:find('\n', 1, true) or 0
  local parsed, header = pcall(cjson.decode, value:sub(1, newline))
  if not (parsed and type(header) == 'table' and type(header[1]) == 'string') then header = {''} end
  return header, value:sub(newline + 1)
end

-- Changes the index from one header's places to another's, and leaves alone those that both have.
local function move(id, from, to)
  local leaving, added, removed = {}, {}, {}
  for at = 2, #from do leaving[from[at]] = true end
  for at = 2, #to do
    if not leaving[to[at]] then
      table.insert(added, '0')  -- its score
      table.insert(added, to[at] .. '\n' .. id)
    end
    leaving[to[at]] = nil
  end
  for place in pairs(leaving) do table.insert(removed, place .. '\n' .. id) end
  if #added > 0 then redis.call('ZADD', INDEX, unpack(added)) end
  if #removed > 0 then redis.call('ZREM', INDEX, unpack(removed)) end
end

local function remove(id, header)
  move(id, header, {})
  redis.call('HDEL', RECORDS, id)
end

-- A full Redis judges a script by its first write, so the one that it refuses comes first.
local function put(new, old_header)
  local header = {new.revision, deadline(now + new.lifetime), unpack(new.places)}
  redis.call('HSET', RECORDS, new.id, cjson.encode(header) .. '\n' .. new.json)
  move(new.id, old_header or {}, header)
end

-- The index

-- Returns the entries with a prefix: the first ones, or those that sort after `after`.
local function entries(prefix, after, count)
  local from = after and '(' .. after or '[' .. prefix
  return redis.call('ZRANGEBYLEX', INDEX, from, '(' .. prefix .. LAST, 'LIMIT', '0', count)
end

-- Returns the row that an entry leads to. It is stale if someone has deleted the record by hand.
local function follow(entry)
  local place, id = entry:match('^([^\n]*)\n?(.*)')
  local header, json = read(id)
  for at = 2, header and #header or 0 do
    if header[at] == place then
      if header[2] >= due then return {id, header[1], json} end
      remove(id, header)  -- so that a backlog of expired records slows one claim, and not each
    end
  end
  redis.call('ZREM', INDEX, entry)
end

-- Iterates over the owners that follow a prefix, in one step each however many records they have.
local function owners(prefix)
  local after
  return function()
    local entry = entries(prefix, after, '1')[1]
    if not entry then return end
    local owner = entry:match('^[^|]*', #prefix + 1)
    after = prefix .. owner .. '|' .. LAST
    return owner
  end
end

-- The server

local function subscribed(owner)
  return redis.call('PUBSUB', 'NUMSUB', CHANNEL .. owner)[2] > 0
end

-- Returns a section of INFO, which is empty if this user may not run it. Asking first keeps the
-- refusal out of the server's ACL log.
local function info(section)
  local asked, allowed = pcall(redis.acl_check_cmd, 'INFO')
  if asked and not allowed then return '' end
  local text = redis.pcall('INFO', section)
  return type(text) == 'string' and text or ''
end

local function field(section, name)
  local _, last = section:find('\n' .. name .. ':', 1, true)
  return last and section:match('[^\r]*', last + 1)
end

local function eviction_refusal()
  local policy = field(info('memory'), 'maxmemory_policy') or ''
  if not policy:find('^allkeys') then return end
  return redis.error_reply(REFUSED .. 'has maxmemory-policy ' .. policy .. ', which can evict an '
    .. 'open key and so buy a job twice. Set it to noeviction or to a volatile-* policy.')
end

-- Returns the seconds since this server took over from another, if it ever did.
local function since_promotion()
  local replication = info('replication')
  if (field(replication, 'second_repl_offset') or '-1') == '-1' then return end
  local history = field(replication, 'master_replid')
  local noted, since = (stored('#primary') or ''):match('(%x+) (%d+)')
  if noted ~= history then
    since = now
    redis.pcall('HSET', RECORDS, '#primary', string.format('%s %d', history, now))
  end
  return (now - since) / 1000
end

local function server_facts()
  return {
    started = tonumber(field(info('server'), 'uptime_in_seconds') or ''),
    promoted = since_promotion(),
    sees_me = subscribed(request.me),
  }
end
"""
)

# No record is read or written until the migration is complete. A server that we would refuse
# anyway is refused before the migration stops the old processes.
_MIGRATED = (
    _PRELUDE
    + """
if format ~= FORMAT then return eviction_refusal() or cjson.encode({unmigrated = true}) end
"""
)

LOOK_UP = (
    _MIGRATED
    + """
-- What cannot be read here is judged when it is parsed.
local function too_old(json, since, as_of)
  local updated = tonumber(json:match('"updated": ([^,]+)') or '') or math.huge
  local expires = tonumber(json:match('"expires": ([^,]+)') or '') or math.huge
  return updated < since or expires <= as_of
end

local function oldest(owner, prefix, limit, since, as_of)
  local rows, page_size, after = {}, limit, nil
  repeat
    local page = entries(prefix .. owner .. '|', after, page_size)
    for _, entry in ipairs(page) do
      local row = follow(entry)
      if row and not too_old(row[3], since, as_of) then table.insert(rows, row) end
      if #rows == limit then return rows end
      after = entry
    end
    page_size = 100
  until #page == 0
  return rows
end

local reply = {by_id = {}, by_job = {}, unattended = {}}
for _, id in ipairs(request.ids) do
  local header, json = read(id)
  if header then table.insert(reply.by_id, {id, header[1], json}) end
end
for _, prefix in ipairs(request.jobs) do
  for _, entry in ipairs(entries(prefix, nil, -1)) do
    reply.by_job[#reply.by_job + 1] = follow(entry)
  end
end
-- A question has the fields of `Orphans`, with a prefix of the index in place of its label.
for position, question in ipairs(request.orphans) do
  for owner in owners(question[1]) do
    if not subscribed(owner) then
      for _, row in ipairs(oldest(owner, unpack(question))) do
        table.insert(reply.unattended, {position - 1, owner, row})
      end
    end
  end
end
if #reply.unattended > 0 then reply.server = server_facts() end
return cjson.encode(reply)
"""
)

SWAP_ALL = (
    _MIGRATED
    + r"""
local refusal = eviction_refusal()
if refusal then return refusal end

-- It comes first, since a full Redis lets a script go on once it has deleted something.
local function purge(limit)
  local expired = redis.call('ZRANGEBYLEX', INDEX, '[deadline ', '(' .. due, 'LIMIT', 0, limit)
  for _, entry in ipairs(expired) do
    local id = entry:match('\n(.*)') or ''
    local header = read(id)
    if header and (header[2] or '') < due then remove(id, header) end
    redis.call('ZREM', INDEX, entry)
  end
end

-- `old` is a revision, or false for no record.
local function swap(old, new)
  local header = read(new.id)
  local revision = header and header[1] or false
  if revision ~= old then
    return resent and revision == new.revision  -- we won, and the reply was lost
  end
  put(new, header)
  return true
end

purge(request.purge_limit)
local won = {}
for position, each in ipairs(request.swaps) do won[position] = swap(each.old, each.new) end
since_promotion()  -- so that a promotion is noted when it happens, and not at some later takeover
return cjson.encode({won = won})
"""
)

# Both listings return some rows, and the cursor of the next page if there is one.
PAGE_OF_ALL = (
    _MIGRATED
    + """
local cursor, found =
  unpack(redis.call('HSCAN', RECORDS, request.cursor or 0, 'COUNT', request.count))
local rows = {}
for at = 1, #found, 2 do
  local id = found[at]
  if id ~= '#format' and id ~= '#primary' then
    local header, json = read(id)
    table.insert(rows, {id, header[1], json})
  end
end
return cjson.encode({rows = rows, cursor = cursor ~= '0' and cursor})
"""
)

PAGE_OF_INDEX = (
    _MIGRATED
    + """
local page, rows = entries(request.prefix, request.cursor, request.count), {}
for _, entry in ipairs(page) do rows[#rows + 1] = follow(entry) end
return cjson.encode({rows = rows, cursor = page[request.count] or false})
"""
)

ABSENT = (
    _PRELUDE
    + """
local absent = {}
for _, owner in ipairs(request.owners) do
  if not subscribed(owner) then table.insert(absent, owner) end
end
return cjson.encode({absent = absent, server = server_facts()})
"""
)

SOME_OWNERS = (
    _PRELUDE
    + """
local some = {}
for owner in owners('owner ') do
  table.insert(some, owner)
  if #some == request.limit then break end
end
return cjson.encode(some)
"""
)

# The steps of the migration, which `_redis` explains.

# Its one key is `sume:format`. It returns 1 if any version has written to this database.
STOP_OLD_VERSIONS = (
    _BASICS
    + """
local format = redis.call('GET', KEYS[1])
if format and format ~= '1' and format ~= FORMAT then return newer(format) end
redis.call('SET', KEYS[1], FORMAT)
return format and 1 or 0
"""
)

COPY = (
    _PRELUDE
    + """
if format and format ~= 'copying' then return end  -- another process has copied everything
redis.call('HSET', RECORDS, '#format', 'copying')
redis.call('ZADD', INDEX, 0, '#')
for _, new in ipairs(request.records) do put(new, (read(new.id))) end
if request.is_last then redis.call('HSET', RECORDS, '#format', 'copied') end
"""
)

OPEN = (
    _PRELUDE
    + """
if format == 'copied' then redis.call('HSET', RECORDS, '#format', FORMAT) end
"""
)
