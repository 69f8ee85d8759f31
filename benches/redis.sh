#!/usr/bin/env bash
# Measures the `cache` example beside redis-server under redis-benchmark, and prints a Markdown table.
#
#     cargo build --release --example cache && benches/redis.sh
#
# ROUNDS, REQUESTS (for each unpipelined run), PORT, SERVER_CPU, CLIENT_CPU and CACHE (the program)
# can be set in the environment.
set -euo pipefail
export LC_ALL=C

rounds=${ROUNDS:-5}
requests=${REQUESTS:-50000}
port=${PORT:-16379}
server_cpu=${SERVER_CPU:-0}
client_cpu=${CLIENT_CPU:-1}
cache=${CACHE:-$(dirname "$0")/../target/release/examples/cache}
candidates=(io_uring epoll redis)
pipelines=(1 16)
commands=(SET GET)
server=
declare -A rates costs

fail() {
    echo "error: $*" >&2
    exit 1
}

is_listening() {
    (: <"/dev/tcp/127.0.0.1/$port") 2>/dev/null
}

start_server() {
    is_listening && fail "port $port is in use; set PORT"
    if [[ $1 == redis ]]; then
        taskset -c "$server_cpu" redis-server --bind 127.0.0.1 --port "$port" --save '' >/dev/null &
    else
        RINGLOOP_BACKEND=$1 taskset -c "$server_cpu" "$cache" "127.0.0.1:$port" >/dev/null &
    fi
    server=$!
    for _ in {1..500}; do
        kill -0 "$server" 2>/dev/null || break
        is_listening && return
        sleep 0.01
    done
    fail "$1 did not start"
}

stop_server() {
    if [[ -n $server ]] && kill "$server" 2>/dev/null; then wait "$server" || true; fi
    server=
}

read_server_cpu_nanos() {
    awk '{ total += $1 } END { printf "%.0f", total }' /proc/"$server"/task/*/schedstat
}

# Arguments: candidate, pipeline depth, command. redis-benchmark fails if a reply is an error.
measure_command() {
    local count=$((requests * ($2 > 1 ? 8 : 1))) before report
    before=$(read_server_cpu_nanos)
    report=$(taskset -c "$client_cpu" redis-benchmark -p "$port" -t "$3" -P "$2" -n "$count" \
        -c 50 -d 64 -r 10000 --csv 2>&1) || fail "redis-benchmark failed on $1: $report"
    costs[$*]+=" $((($(read_server_cpu_nanos) - before) / count))"
    rates[$*]+=" $(awk -F '"' -v command="$3" '$2 == command { printf "%.0f", $4 }' <<<"$report")"
}

median() {
    xargs -n 1 <<<"$1" | sort -n |
        awk '{ v[NR] = $1 } END { printf "%.0f", (v[int((NR + 1) / 2)] + v[int(NR / 2) + 1]) / 2 }'
}

# Arguments: pipeline depth, command.
print_row() {
    local name
    printf '| %s, %s deep |' "$2" "$1"
    for name in "${candidates[@]}"; do
        printf ' %s/s (%s ns) |' "$(median "${rates[$name $*]}")" "$(median "${costs[$name $*]}")"
    done
    for name in io_uring epoll; do
        awk "BEGIN { printf \" %.2fx |\", $(median "${rates[$name $*]}") / $(median "${rates[redis $*]}") }"
    done
    echo
}

[[ -x $cache ]] || fail "$cache is missing; run: cargo build --release --example cache"
for tool in redis-server redis-benchmark taskset; do
    command -v "$tool" >/dev/null || fail "$tool is not installed"
done
trap stop_server EXIT

for ((round = 0; round < rounds; round++)); do
    for index in "${!candidates[@]}"; do
        # Odd rounds are reversed, so that drift in the machine's speed biases no candidate.
        name=${candidates[round % 2 ? -1 - index : index]}
        start_server "$name"
        for pipeline in "${pipelines[@]}"; do
            for command in "${commands[@]}"; do measure_command "$name" "$pipeline" "$command"; done
        done
        stop_server
    done
done

echo "Redis $(redis-server --version | grep -o 'v=[^ ]*' | cut -c 3-), 50 connections, 10,000 keys, 64 B values."
echo "Medians of $rounds interleaved rounds. In brackets: the server's CPU time per request."
echo
echo '| Work | io_uring | epoll | redis-server | io_uring result | epoll result |'
echo '|---|--:|--:|--:|--:|--:|'
for pipeline in "${pipelines[@]}"; do
    for command in "${commands[@]}"; do print_row "$pipeline" "$command"; done
done
