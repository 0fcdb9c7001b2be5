-- Give up a lease. An empty value stays for a while, to show that its holder left on purpose.
-- KEYS: the lease. ARGV: the holder. Safe to resend.
if redis.call('GET', KEYS[1]) == ARGV[1] then
  redis.call('SET', KEYS[1], '', 'KEEPTTL')
end
