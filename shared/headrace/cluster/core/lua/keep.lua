-- Keep the keys of tables whose registrations stand, and say which tables need more than that.
-- KEYS: the set of tables, and then each table's registration, routing, schema, status and fills.
-- ARGV: each table's name, its registration, and the number of its definition or an empty text.
-- Returns the positions, from 0, of the tables for which Redis says anything else. Safe to resend.
local changed = {}
for n = 0, #ARGV / 3 - 1 do
  local key, name, registration, definition = 2 + 5 * n, unpack(ARGV, 3 * n + 1, 3 * n + 3)
  if redis.call('GET', KEYS[key]) == registration
    and redis.call('SISMEMBER', KEYS[1], name) == 1
    and redis.call('EXISTS', KEYS[key + 1]) == 1
    and (redis.call('HGET', KEYS[key + 3], 'definition') or '') == definition
  then
    for derived = key + 1, key + 4 do redis.call('PERSIST', KEYS[derived]) end
  else
    changed[#changed + 1] = n
  end
end
return changed
