-- Accept a push.
-- KEYS: the inbox's stream, its rows, its notes, and the table's registration.
-- ARGV: the header, the rows, their cost in bytes, the inbox's limit, a random number of 32 bits,
-- and the table's location.
-- Returns the entry's id, 'unknown' or 'full'. A resend adds a second entry, which the worker knows
-- by the push's id.
--
-- An id is ERA-TIME. A new era begins whenever Redis may have lost entries, so that no id is ever
-- used twice, and a table's position in an earlier era passes over no later entry.
local stream, rows, notes = KEYS[1], KEYS[2], KEYS[3]
if redis.call('EXISTS', KEYS[4]) == 0 then return 'unknown' end

local found = redis.call('HMGET', notes, 'bytes', 'server', 'era', 'time')
local bytes, era = tonumber(found[1] or 0), tonumber(found[3] or 0)
if bytes > 0 and bytes + ARGV[3] > tonumber(ARGV[4]) then return 'full' end

-- Leases and tasks need room too, and only they can empty an inbox.
local facts = redis.call('INFO', 'server', 'replication', 'memory')
local most = tonumber(facts:match('\nmaxmemory:(%d+)') or 0)
if most > 0 and (facts:match('\nused_memory:(%d+)') or 0) + 2 * ARGV[3] > 0.8 * most then
  return 'full'
end

local server = (facts:match('run_id:(%w+)') or '') .. (facts:match('master_replid:(%w+)') or '')
if server ~= found[2] then
  era = (math.floor(era / 2^32) + 1) * 2^32 + ARGV[5]
end
local now = redis.call('TIME')
local time = math.max(now[1] * 1e6 + now[2], tonumber(found[4] or 0) + 1)
era, time = string.format('%.0f', era), string.format('%.0f', time)

local id = redis.call('XADD', stream, era .. '-' .. time, 'header', ARGV[1], 'cost', ARGV[3])
redis.call('HSET', rows, id, ARGV[2])
redis.call('HSET', notes, 'server', server, 'era', era, 'time', time, 'location', ARGV[6])
redis.call('HINCRBY', notes, 'bytes', ARGV[3])
return id
