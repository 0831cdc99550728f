-- A wrk script that posts the file named after `--`, and prints the counts as JSON.
-- By default, wrk counts only statuses of 400 and above as errors, and exits with code 0 even then.
local threads = {}
non_200_count = 0 -- global, so that thread:get() can read it

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  wrk.method = "POST"
  wrk.headers["Content-Type"] = "application/json"
  wrk.body = assert(io.open(args[1], "rb")):read("*a")
end

function response(status)
  if status ~= 200 then
    non_200_count = non_200_count + 1
  end
end

function done(summary)
  local total_non_200_count = 0
  for _, thread in ipairs(threads) do
    total_non_200_count = total_non_200_count + thread:get("non_200_count")
  end
  local errors = summary.errors
  local socket_error_count = errors.connect + errors.read + errors.write + errors.timeout
  print(string.format(
    '{"response_count": %d, "duration_us": %d, "non_200_count": %d, "socket_error_count": %d}',
    summary.requests, summary.duration, total_non_200_count, socket_error_count
  ))
end
