//! The `cache` example with `redis-cli`, `redis-benchmark` and raw clients.

use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::process::Command;

use rustix::process::Signal;

use super::launch::*;
use crate::support::*;

/// Runs a tool with `bytes` as its input, and returns its output.
#[track_caller]
fn run_redis_tool(tool: &str, server: SocketAddr, arguments: &str, bytes: &[u8]) -> Vec<u8> {
    let line =
        format!("{} {tool} -h {} -p {} {arguments}", TEST_TIMEOUT.as_secs(), server.ip(), server.port());
    let output = Command::new("timeout")
        .args(line.split_whitespace())
        .stdin(create_stdin_file(bytes))
        .output()
        .unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

on_both_backends!(
    fn redis_cli_sees_one_keyspace_and_an_eight_mebibyte_value(backend: Backend) {
        if !is_installed("redis-cli") {
            return;
        }
        let (server, address) = start_example("cache", backend, &[]);
        let cli = |arguments, input: &[u8]| run_redis_tool("redis-cli", address, arguments, input);
        let value = random_bytes(1, 8 << 20);
        assert_eq!(cli("-x set large", &value), b"OK\n");
        // Each run opens a new connection, which is assigned to the next loop.
        (0..2).for_each(|_| assert!(cli("get large", b"").strip_suffix(b"\n") == Some(&value)));
        assert_eq!(cli("", b"SET k v EX 100\nGET k\nDEL k large\nPING\n"), b"OK\nv\n2\nPONG\n");
        assert!(cli("--pipe", b"SET a 1\r\nSET b 2\r\n").ends_with(b"errors: 0, replies: 2\n"));
        assert_exits_on_signal(server, Signal::TERM);
    }

    fn redis_benchmark_runs_with_pipelining(backend: Backend) {
        if !is_installed("redis-benchmark") {
            return;
        }
        let (_server, address) = start_example("cache", backend, &[]);
        let report =
            run_redis_tool("redis-benchmark", address, "-t ping,set,get -n 8000 -P 16 -d 5 --csv", b"");
        let report = String::from_utf8(report).unwrap();
        let tests: Vec<_> = report.lines().filter_map(|line| line.split('"').nth(1)).collect();
        assert!(tests.ends_with(&["PING_INLINE", "PING_MBULK", "SET", "GET"]), "{report}");
        assert!(exchange(&connect(address), b"GET key:__rand_int__\n").starts_with(b"$5\r\n"));
    }

    fn a_client_may_write_two_million_commands_before_it_reads(backend: Backend) {
        let (_server, address) = start_example("cache", backend, &[]);
        let mut client = connect(address);
        client.write_all(b"SET k 0123456789abcdef\r\n").unwrap();
        client.write_all(&b"*2\r\n$3\r\nGET\r\n$1\r\nk\r\n".repeat(2_000_000)).unwrap();
        let expected = [&b"+OK\r\n"[..], &b"$16\r\n0123456789abcdef\r\n".repeat(2_000_000)].concat();
        assert!(read_exactly(&client, expected.len()) == expected);
    }

    fn a_message_reaches_subscribers_on_every_loop(backend: Backend) {
        let (_server, address) = start_example("cache", backend, &[]);
        let mut subscribers = [(); 4].map(|()| BufReader::new(connect(address)));
        let sixth_line = |client: &mut BufReader<_>| client.lines().nth(5).unwrap().unwrap();
        for subscriber in &mut subscribers {
            subscriber.get_mut().write_all(b"SUBSCRIBE news\r\n").unwrap();
            assert_eq!(sixth_line(subscriber), ":1");
        }
        assert_eq!(exchange(&connect(address), b"PUBLISH news extra\r\n"), b":4\r\n");
        let message = b"*3\r\n$7\r\nmessage\r\n$4\r\nnews\r\n$5\r\nextra\r\n";
        subscribers
            .into_iter()
            .for_each(|subscriber| assert_eq!(read_exactly(subscriber, message.len()), message));
    }
);
