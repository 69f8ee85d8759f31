//! One client's connection: its commands and their replies.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringloop::{CloseReason, Conn, Handler, Options, local};

use super::resp::{self, Argument, ParseError, encode_bulk_strings};
use super::store::Store;

const MIB: usize = 1024 * 1024;
const OK: &[u8] = b"+OK\r\n";
const NULL: &[u8] = b"$-1\r\n";

pub struct Client {
    store: Arc<Store>,
    subscriptions: BTreeSet<Vec<u8>>,
}

impl Handler for Client {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        let mut consumed = 0;
        let mut words = Vec::new();
        while consumed < data.len() && conn.is_open() && !conn.is_paused() {
            match resp::parse(&data[consumed..], &mut words) {
                Ok(length) => {
                    consumed += length;
                    if let Err(message) = self.run_command(conn, &words) {
                        write!(conn, "-ERR {message}\r\n").ok();
                    }
                }
                Err(ParseError::Incomplete(length)) => {
                    conn.need(length);
                    break;
                }
                Err(ParseError::Malformed(message)) => {
                    write!(conn, "-ERR Protocol error: {message}\r\n").ok();
                    conn.close_with_error(message);
                }
            }
        }
        consumed
    }

    fn on_close(&mut self, conn: &mut Conn<'_>, _: CloseReason) {
        while let Some(name) = self.subscriptions.pop_first() {
            self.leave_channel(conn, &name);
        }
    }
}

impl Client {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, subscriptions: BTreeSet::new() }
    }

    pub fn options() -> Options {
        // Pipelining clients write all commands before reading any reply. With the default `pause_above`, the
        // server would pause reads while the client is still writing, and both would deadlock.
        Options::new().pause_above(256 * MIB).max_output(512 * MIB).max_input(resp::MAX_COMMAND)
    }

    fn run_command(&mut self, conn: &mut Conn<'_>, words: &[Argument<'_>]) -> Result<(), String> {
        let Some((name, arguments)) = words.split_first() else { return Ok(()) };
        let is_subscriber = !self.subscriptions.is_empty();
        match (to_upper_case(name, &mut [0; 16]), arguments) {
            (b"SUBSCRIBE", [_, ..]) => arguments.iter().for_each(|name| self.subscribe(conn, name)),
            (b"UNSUBSCRIBE", _) => self.unsubscribe(conn, arguments),
            (b"QUIT", _) => {
                conn.write(OK);
                conn.close();
            }
            (b"PING", [] | [_]) if is_subscriber => {
                conn.write(&encode_bulk_strings(
                    b"*2\r\n",
                    &[b"pong", arguments.first().map_or(&[], |text| text)],
                ));
            }
            _ if is_subscriber => return Err("a subscriber may only (UN)SUBSCRIBE, PING and QUIT".into()),
            (b"PING", []) => _ = conn.write(b"+PONG\r\n"),
            (b"PING" | b"ECHO", [text]) => _ = conn.write(&encode_bulk_strings(b"", &[text])),
            (b"GET", [key]) => _ = conn.write_shared(self.store.get(key).unwrap_or(NULL.into())),
            (b"SET", [key, value, expiry @ ..]) => {
                // Values are stored encoded, so that GET shares the buffer instead of encoding it.
                self.store.set(key, encode_bulk_strings(b"", &[value]).into(), parse_expiry(expiry)?);
                conn.write(OK);
            }
            (b"DEL", [_, ..]) => {
                write_count(conn, arguments.iter().filter(|key| self.store.remove(key)).count())
            }
            (b"PUBLISH", [name, text]) => self.publish(conn, name, text),
            (b"PING" | b"ECHO" | b"GET" | b"SET" | b"DEL" | b"SUBSCRIBE" | b"PUBLISH", _) => {
                return Err(format!("wrong number of arguments for '{}' command", name.escape_ascii()));
            }
            _ => return Err(format!("unknown command '{}'", name[..name.len().min(128)].escape_ascii())),
        }
        Ok(())
    }

    fn publish(&self, conn: &mut Conn<'_>, name: &[u8], text: &[u8]) {
        let channel = self.store.lock_channels().get(name).cloned();
        let message = || encode_bulk_strings(b"*3\r\n", &[b"message", name, text]);
        let subscribers = channel.map_or(0, |channel| channel.publish_from(conn, message()));
        write_count(conn, subscribers);
    }

    fn subscribe(&mut self, conn: &mut Conn<'_>, name: &[u8]) {
        self.store.lock_channels().entry(name.into()).or_default().subscribe(conn);
        self.subscriptions.insert(name.into());
        self.write_confirmation(conn, b"subscribe", name);
    }

    /// An empty `names` unsubscribes from every channel.
    fn unsubscribe(&mut self, conn: &mut Conn<'_>, names: &[Argument<'_>]) {
        let names = match names {
            [] => self.subscriptions.iter().cloned().map(Argument::from).collect(),
            _ => names.to_vec(),
        };
        for name in &names {
            self.subscriptions.remove(&**name);
            self.leave_channel(conn, name);
            self.write_confirmation(conn, b"unsubscribe", name);
        }
        if names.is_empty() {
            conn.write(b"*3\r\n$11\r\nunsubscribe\r\n$-1\r\n:0\r\n");
        }
    }

    /// Removes the channel when its last subscriber unsubscribes.
    fn leave_channel(&self, conn: &mut Conn<'_>, name: &[u8]) {
        let mut channels = self.store.lock_channels();
        let Some(channel) = channels.get(name) else { return };
        channel.unsubscribe(conn);
        if channel.subscribers() == 0 {
            channels.remove(name);
        }
    }

    fn write_confirmation(&self, conn: &mut Conn<'_>, action: &[u8], name: &[u8]) {
        conn.write(&encode_bulk_strings(b"*3\r\n", &[action, name]));
        write_count(conn, self.subscriptions.len());
    }
}

fn write_count(conn: &mut Conn<'_>, count: usize) {
    write!(conn, ":{count}\r\n").ok();
}

/// Returns an empty slice if `word` is longer than `buffer`, since it cannot be a command name.
fn to_upper_case<'a>(word: &[u8], buffer: &'a mut [u8]) -> &'a [u8] {
    let Some(upper) = buffer.get_mut(..word.len()) else { return &[] };
    upper.copy_from_slice(word);
    upper.make_ascii_uppercase();
    upper
}

/// Parses the `EX` or `PX` option of SET into a deadline.
fn parse_expiry(expiry: &[Argument<'_>]) -> Result<Option<Instant>, &'static str> {
    let (unit, count): (fn(u64) -> Duration, _) = match expiry {
        [] => return Ok(None),
        [unit, count] if unit.eq_ignore_ascii_case(b"EX") => (Duration::from_secs, count),
        [unit, count] if unit.eq_ignore_ascii_case(b"PX") => (Duration::from_millis, count),
        _ => return Err("syntax error"),
    };
    let count = str::from_utf8(count).ok().and_then(|count| count.parse().ok()).filter(|&count| count > 0);
    let deadline = count.and_then(|count| local::now().checked_add(unit(count)));
    deadline.map(Some).ok_or("invalid expire time in 'set' command")
}
