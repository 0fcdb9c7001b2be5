-- Say whether a wake-up is to be sent, and mark it as sent.
-- KEYS: its mark, and its queue. ARGV: the text by which its message is known, and the seconds that
-- the mark lasts.
-- Returns 1 or 0. A resend returns 0, and then beat sends the wake-up once the mark has lapsed.
--
-- The mark covers the moments in which a message is on its way into the queue or out of it. It has
-- to lapse soon, because the message may get lost there.
if not redis.call('SET', KEYS[1], 1, 'NX', 'EX', ARGV[2]) then return 0 end
for _, message in ipairs(redis.call('LRANGE', KEYS[2], 0, -1)) do
  if string.find(message, ARGV[1], 1, true) then return 0 end
end
return 1
