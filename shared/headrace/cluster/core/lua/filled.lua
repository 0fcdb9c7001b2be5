-- Say which keys hold something: a stream that has entries, or a key of any other type.
-- KEYS: any. Returns their positions, from 0. It writes nothing.
local found = {}
for n, key in ipairs(KEYS) do
  local kind = redis.call('TYPE', key).ok
  if kind ~= 'none' and (kind ~= 'stream' or redis.call('XLEN', key) > 0) then
    found[#found + 1] = n - 1
  end
end
return found
