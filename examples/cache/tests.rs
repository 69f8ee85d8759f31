//! The commands of the `cache` example, on a virtual clock: `cargo test --test cache_example`.

mod client;
mod resp;
#[expect(dead_code, reason = "only the server sweeps on a timer")]
mod store;
mod test_cache;

use std::time::Duration;

use resp::{ParseError, encode_bulk_strings, parse};
use ringloop::CloseReason;
use test_cache::{TestCache, assert_split_invariant};

const MILLISECOND: Duration = Duration::from_millis(1);

fn encode_array(words: &[&[u8]]) -> Vec<u8> {
    encode_bulk_strings(format!("*{}\r\n", words.len()).as_bytes(), words)
}

#[track_caller]
fn assert_replies(exchanges: &[(&str, &str)]) {
    let cache = TestCache::default();
    let client = cache.connect_client();
    for (request, reply) in exchanges {
        assert_eq!(client.ask(format!("{request}\r\n")), format!("{reply}\r\n"), "{request}");
    }
}

#[test]
fn keys_are_set_read_and_deleted_in_any_letter_case() {
    assert_replies(&[
        ("ping", "+PONG"),
        ("PiNg there", "$5\r\nthere"),
        ("GET k", "$-1"),
        ("*3\r\n$3\r\nset\r\n$1\r\nk\r\n$4\r\na\r\nb", "+OK"),
        ("get k", "$4\r\na\r\nb"),
        ("get K", "$-1"),
        ("SET j ''", "+OK"),
        ("GET j", "$0\r\n"),
        ("del k j k missing", ":2"),
        ("GET k", "$-1"),
    ]);
}

#[test]
fn inline_commands_support_whitespace_quotes_and_escapes() {
    assert_replies(&[
        ("\n\r\n  set \t k   \"two words\"  \nget k", "+OK\r\n$9\r\ntwo words"),
        (r#"echo "\x41\t\"\\\n""#, "$5\r\nA\t\"\\\n"),
        (r"echo 'it\'s \n'", "$7\r\nit's \\n"),
    ]);
}

#[test]
fn an_invalid_command_gets_an_error_and_the_connection_stays_open() {
    let expiry = "-ERR invalid expire time in 'set' command";
    assert_replies(&[
        ("FLUSHALL", "-ERR unknown command 'FLUSHALL'"),
        ("\"two\\r\\nlines, and a long name\"", "-ERR unknown command 'two\\r\\nlines, and a long name'"),
        ("get", "-ERR wrong number of arguments for 'get' command"),
        ("set k v ex", "-ERR syntax error"),
        ("set k v ex 1 px 1", "-ERR syntax error"),
        ("set k v ex 0", expiry),
        ("set k v px -1", expiry),
        ("set k v px soon", expiry),
        ("set k v ex 18446744073709551615", expiry),
        ("get k", "$-1"),
    ]);
}

#[test]
fn a_malformed_command_gets_an_error_and_closes_only_its_connection() {
    let cache = TestCache::default();
    let other_client = cache.connect_client();
    for (request, message) in [
        ("*x\r\n", "invalid length"),
        ("*1\r\n$-1\r\n", "invalid length"),
        ("*1\r\n$99999999999999999999", "invalid length"),
        ("*1\r\nPING\r\n", "expected '$'"),
        ("*2000000\r\n", "too many arguments"),
        ("*1\r\n$1\r\nPING\r\n", "a string is longer than its stated length"),
        ("*1\r\n$4000000000\r\n", "the command is longer than 64 MiB"),
        ("get \"k\r\n", "unbalanced quotes"),
        (&"a".repeat(64 * 1024), "the inline command is longer than 64 KiB"),
    ] {
        let client = cache.connect_client();
        assert_eq!(
            client.ask(format!("PING\n{request}")),
            format!("+PONG\r\n-ERR Protocol error: {message}\r\n")
        );
        assert!(client.saw_eof() && matches!(client.close_reason(), Some(CloseReason::Protocol(_))));
    }
    assert_eq!(other_client.ask("quit\nping\n"), "+OK\r\n");
}

#[test]
fn a_key_expires_on_time_unless_it_is_set_again() {
    let cache = TestCache::default();
    let client = cache.connect_client();
    client.ask("SET a 1 EX 2\nSET b 1 px 2000\nSET c 1 PX 5\nSET c 2\nSET d 1 PX 5\nSET d 2 EX 3\n");
    cache.test.advance(1999 * MILLISECOND);
    assert_eq!(client.ask("GET a\nGET b\n"), "$1\r\n1\r\n".repeat(2));
    cache.test.advance(MILLISECOND);
    assert_eq!(client.ask("GET a\nDEL b\n"), "$-1\r\n:0\r\n");
    cache.store.sweep();
    assert_eq!(client.ask("GET c\nGET d\n"), "$1\r\n2\r\n".repeat(2));
}

#[test]
fn expired_keys_do_not_accumulate() {
    let cache = TestCache::default();
    let client = cache.connect_client();
    let stored_count = || cache.store.lock_shard(b"").entries.len();
    for round in 0..20 {
        client.ask((0..640).map(|key| format!("SET {round}:{key} v PX 1\n")).collect::<String>());
        cache.test.advance(MILLISECOND);
    }
    assert!((1..=40).contains(&stored_count()), "one shard holds {} keys", stored_count());
    cache.store.sweep();
    assert_eq!(stored_count(), 0);
}

#[test]
fn subscribers_receive_messages_until_they_unsubscribe() {
    let cache = TestCache::default();
    let publisher = cache.connect_client();
    let first = cache.connect_client();
    let second = cache.connect_client();
    let confirmation = |action: &str, name, count| {
        format!("*3\r\n${}\r\n{action}\r\n$1\r\n{name}\r\n:{count}\r\n", action.len())
    };
    let expected = [("a", 1), ("b", 2), ("a", 2)].map(|(name, count)| confirmation("subscribe", name, count));
    assert_eq!(first.ask("subscribe a b a\n"), expected.concat());
    second.ask("SUBSCRIBE b\n");
    assert_eq!(publisher.ask("PUBLISH b 1\nPUBLISH a 2\nPUBLISH c 3\n"), ":2\r\n:1\r\n:0\r\n");
    assert_eq!(
        first.read(),
        [encode_array(&[b"message", b"b", b"1"]), encode_array(&[b"message", b"a", b"2"])].concat()
    );
    assert_eq!(second.read(), encode_array(&[b"message", b"b", b"1"]));

    assert_eq!(first.ask("PING\n"), encode_array(&[b"pong", b""]));
    assert!(first.ask("GET k\n").starts_with(b"-ERR a subscriber"));
    let expected = [("a", 1), ("b", 0)].map(|(name, count)| confirmation("unsubscribe", name, count));
    assert_eq!(first.ask("UNSUBSCRIBE\nGET k\n"), expected.concat() + "$-1\r\n");
    second.reset();
    assert!(cache.store.lock_channels().is_empty());
}

#[test]
fn replies_are_the_same_for_any_split() {
    let stream = [
        &encode_array(&[b"SET", b"k", b"0123456789"])[..],
        b"get 'k'\r\n*0\r\n",
        &encode_array(&[b"DEL", b"", b"k"]),
    ];
    let stream = stream.concat();
    for size in 1..stream.len() {
        assert_split_invariant(&stream.chunks(size).collect::<Vec<_>>());
    }
}

#[test]
fn a_command_is_not_reparsed_for_each_argument() {
    let command = encode_array(&[&b"key"[..]; 10_000]);
    let mut length = 1;
    let mut attempts = 0;
    while let Err(ParseError::Incomplete(needed_len)) = parse(&command[..length], &mut Vec::new()) {
        length = needed_len;
        attempts += 1;
    }
    assert!(length == command.len() && attempts < 40, "{attempts} attempts");
}
