//! The same random requests give the same results on the test loop and on each real backend.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::panic::resume_unwind;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;
use std::{mem, thread};

use fastrand::Rng;
use ringloop::testing::{TestLoop, for_each_seed};
use ringloop::{Bytes, CloseReason, Conn, Handler};

use crate::support::{ANY_PORT, connect, loop_builder, on_both_backends, random_bytes, receive_event, reset};

const CLIENT_COUNT: usize = 6;
const AMPLIFICATION: usize = 40;

/// A request is one of these opcodes, a 4-byte big-endian length, and a payload of that length.
mod opcode {
    pub const ECHO: u8 = b'e';
    pub const AMPLIFY: u8 = b'a';
    pub const PAUSE: u8 = b'p';
    pub const BLOCK: u8 = b'b';
    pub const SHUTDOWN_WRITE: u8 = b's';
    pub const CLOSE: u8 = b'c';
    pub const PANIC: u8 = b'!';
}

/// The input and close reason that a handler observed, regardless of how reads split the input.
#[derive(Debug, Default, PartialEq)]
struct Observation {
    requests: Vec<(u8, Bytes)>,
    unconsumed_at_eof: Option<Vec<u8>>,
    reason: String,
}

struct OpcodeHandler {
    observation: Observation,
    report: Sender<Observation>,
}

impl OpcodeHandler {
    fn handle_request(&mut self, conn: &mut Conn<'_>, opcode: u8, payload: Bytes) {
        self.observation.requests.push((opcode, payload.clone()));
        let reply_and_resume = |_: &mut Self, conn: &mut Conn<'_>, reply: Bytes| {
            conn.write_shared(reply);
            conn.resume_reading();
        };
        match opcode {
            opcode::AMPLIFY => (0..AMPLIFICATION).for_each(|_| _ = conn.write_shared(payload.clone())),
            opcode::PAUSE => {
                conn.pause_reading();
                conn.schedule(Duration::from_micros(200), move |this, conn| {
                    reply_and_resume(this, conn, payload)
                });
            }
            opcode::BLOCK => {
                conn.pause_reading();
                conn.spawn_blocking(move || payload, reply_and_resume).unwrap();
            }
            opcode::SHUTDOWN_WRITE => _ = conn.shutdown_write(),
            opcode::CLOSE => conn.close(),
            opcode::PANIC => resume_unwind(Box::new("injected")),
            _ => _ = conn.write(&payload),
        }
    }
}

impl Handler for OpcodeHandler {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        let mut rest = data;
        while let Some((&[opcode, a, b, c, d], body)) = rest.split_first_chunk() {
            let length = u32::from_be_bytes([a, b, c, d]) as usize;
            if conn.is_paused() || !conn.is_open() {
                break;
            }
            let Some((payload, after)) = body.split_at_checked(length) else {
                conn.need(5 + length);
                break;
            };
            self.handle_request(conn, opcode, Bytes::copy_from_slice(payload));
            rest = after;
        }
        data.len() - rest.len()
    }

    fn on_eof(&mut self, conn: &mut Conn<'_>, unconsumed: &[u8]) {
        self.observation.unconsumed_at_eof = Some(unconsumed.to_vec());
        conn.finish();
    }

    fn on_close(&mut self, _: &mut Conn<'_>, reason: CloseReason) {
        self.observation.reason = match reason {
            CloseReason::Io(error) => error.kind().to_string(),
            reason => reason.name().into(),
        };
        self.report.send(mem::take(&mut self.observation)).unwrap();
    }
}

struct ClientScript {
    writes: Vec<Vec<u8>>,
    /// Whether the client ends with a reset, once it has every reply, instead of with EOF.
    resets: bool,
}

fn random_size(random: &mut Rng, bits: u32) -> usize {
    let limit = 1 << random.u32(..=bits);
    random.usize(1..=limit)
}

impl ClientScript {
    fn random(random: &mut Rng) -> Self {
        use opcode::*;
        let resets = random.u8(..4) == 0;
        let mut stream = Vec::new();
        for _ in 0..random.usize(1..12) {
            let opcodes: &[u8] = if resets || random.u8(..12) > 0 {
                &[ECHO, ECHO, AMPLIFY, PAUSE, BLOCK]
            } else {
                &[SHUTDOWN_WRITE, CLOSE, PANIC]
            };
            let length = random_size(random, 18);
            stream.push(*random.choice(opcodes).unwrap());
            stream.extend((length as u32).to_be_bytes());
            stream.extend(random_bytes(random.u64(..), length));
        }
        if !resets && random.bool() {
            stream.truncate(stream.len().saturating_sub(random_size(random, 8)).max(1));
        }
        let mut writes = Vec::new();
        let mut rest = &stream[..];
        while let Some(write) =
            rest.split_off(..random_size(random, 19).min(rest.len())).filter(|write| !write.is_empty())
        {
            writes.push(write.to_vec());
        }
        Self { writes, resets }
    }

    fn run_on_test_loop(&self, seed: u64) -> (Observation, Bytes) {
        let test = TestLoop::new().scrambled(seed).allow_panics();
        let (report, reports) = mpsc::channel();
        let client = test.accept(OpcodeHandler { observation: Observation::default(), report });
        self.writes.iter().for_each(|write| client.send(write));
        test.advance(Duration::from_secs(1));
        if self.resets {
            client.reset()
        } else {
            client.half_close()
        }
        (reports.try_recv().unwrap(), client.read())
    }

    /// Runs the script on a real socket, and returns the reply.
    fn run_on_socket(&self, address: SocketAddr, reply_length: usize, has_panicked: bool) -> Vec<u8> {
        let mut client = &connect(address);
        let mut reply = Vec::new();
        thread::scope(|scope| {
            scope.spawn(move || {
                let mut result = self.writes.iter().try_for_each(|write| client.write_all(write));
                if !self.resets {
                    result = result.and_then(|()| client.shutdown(Shutdown::Write));
                }
                assert!(result.is_ok() || has_panicked, "{result:?}");
            });
            let limit = if self.resets { reply_length as u64 } else { u64::MAX };
            let result = client.take(limit).read_to_end(&mut reply);
            assert!(result.is_ok() || has_panicked, "{result:?}");
        });
        if self.resets {
            reset(client);
        }
        reply
    }
}

on_both_backends!(
    fn handlers_observe_the_same_events_as_on_the_test_loop(backend: Backend) {
        for_each_seed(12, |seed| {
            let mut random = Rng::with_seed(seed);
            let scripts: Vec<_> = (0..CLIENT_COUNT).map(|_| ClientScript::random(&mut random)).collect();
            let expected: Vec<_> = scripts.iter().map(|script| script.run_on_test_loop(seed)).collect();
            // The smallest `ring_buffers` values cause buffer exhaustion on io_uring.
            let event_loop = loop_builder(backend).ring_buffers(2 << random.u8(..8)).build().unwrap();
            thread::scope(|scope| {
                for (script, (observation, reply)) in scripts.iter().zip(&expected) {
                    let (report, reports) = mpsc::channel();
                    let factory =
                        move || OpcodeHandler { observation: Observation::default(), report: report.clone() };
                    let address = event_loop.listen(ANY_PORT, factory).unwrap().local_addr();
                    scope.spawn(move || {
                        assert!(
                            script.run_on_socket(address, reply.len(), observation.reason == "panic")
                                == *reply,
                            "the replies differ"
                        );
                        let actual = receive_event(&reports);
                        assert_eq!(actual.reason, observation.reason);
                        assert!(actual == *observation, "the handlers saw different input");
                    });
                }
            });
        });
    }
);
