-- Post the outcomes of entries that every shard has committed, and take them out of the inbox.
-- KEYS: the inbox's stream, its rows, its notes, and then each entry's receipt.
-- ARGV: the seconds that a receipt lasts, and then each entry's id, cost and outcome.
-- Safe to resend.
for n = 4, #KEYS do
  local id, cost, outcome = unpack(ARGV, 3 * n - 10, 3 * n - 8)
  redis.call('DEL', KEYS[n])
  redis.call('RPUSH', KEYS[n], outcome)
  redis.call('EXPIRE', KEYS[n], ARGV[1])
  if redis.call('XDEL', KEYS[1], id) == 1 then
    redis.call('HDEL', KEYS[2], id)
    redis.call('HINCRBY', KEYS[3], 'bytes', '-' .. cost)
  end
end
