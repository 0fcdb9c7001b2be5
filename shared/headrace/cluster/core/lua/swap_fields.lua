-- Set some fields of a hash, unless any of them has changed since it was read.
-- KEYS: the hash. ARGV: its lifetime in seconds, and then each field's name, old value and new value.
-- An empty value stands for no field. Returns 1 if it set them. A resend returns 0.
for n = 2, #ARGV, 3 do
  if (redis.call('HGET', KEYS[1], ARGV[n]) or '') ~= ARGV[n + 1] then return 0 end
end
for n = 2, #ARGV, 3 do
  redis.call('HSET', KEYS[1], ARGV[n], ARGV[n + 2])
end
redis.call('EXPIRE', KEYS[1], ARGV[1])
return 1
