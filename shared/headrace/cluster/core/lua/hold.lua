-- Take or renew a lease.
-- KEYS: the lease. ARGV: the holder, its time in milliseconds, and a prefix of the earlier holders
-- that are known to be gone. Returns 1 if the lease is now the holder's. Safe to resend.
local held, holder, gone = redis.call('GET', KEYS[1]), ARGV[1], ARGV[3]
if held and held ~= '' and held ~= holder and (gone == '' or held:sub(1, #gone) ~= gone) then
  return 0
end
redis.call('SET', KEYS[1], holder, 'PX', ARGV[2])
return 1
