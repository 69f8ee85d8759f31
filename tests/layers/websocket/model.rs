//! A simple reference model of frame decoding, and an assertion that the layer matches it.

use ringloop::testing::{Peer, TestLoop};
use ringloop::websocket::WebSocket;
use ringloop::{CloseReason, Conn, Handler, Message, Options};

/// The example in RFC 6455, section 1.3.
pub const REQUEST: &str = "GET /chat?room=1 HTTP/1.1\r\nHost: server.example.com\r\nUpgrade: websocket\r\n\
    Connection: Upgrade\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Version: 13\r\n\r\n";

// The first byte of a frame
pub const FINAL: u8 = 0x80;
pub const CONTINUATION: u8 = 0;
pub const TEXT: u8 = 1;
pub const BINARY: u8 = 2;
pub const CLOSE: u8 = 8;
pub const PING: u8 = 9;
pub const PONG: u8 = 10;

const MASKED: u8 = 0x80;

/// The side that is under test.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TestedSide {
    Server,
    Client,
}

pub struct MessageEcho;

impl Handler for MessageEcho {
    fn on_message(&mut self, conn: &mut Conn<'_>, message: Message<'_>) {
        conn.write_message(message);
    }
}

impl TestedSide {
    pub fn websocket(self) -> WebSocket {
        match self {
            Self::Server => WebSocket::server(),
            Self::Client => WebSocket::client("localhost", "/"),
        }
    }

    /// Opens a connection, completes the handshake and consumes the handshake's output.
    pub fn open(self, test: &TestLoop, options: Options, handler: impl Handler) -> Peer {
        let peer = test.accept_with(options.layer(self.websocket()), handler);
        match self {
            Self::Server => assert!(peer.ask(REQUEST).starts_with(b"HTTP/1.1 101")),
            Self::Client => peer.send(generate_response(test, &peer.read())),
        }
        peer
    }

    /// Encodes a frame for this side to receive: masked for a server, unmasked for a client.
    pub fn encode_frame(self, first_byte: u8, payload: impl AsRef<[u8]>) -> Vec<u8> {
        let payload = payload.as_ref();
        let masked = if self == Self::Server { MASKED } else { 0 };
        let mut frame = match payload.len() {
            length @ ..126 => vec![first_byte, masked | length as u8],
            length @ ..65_536 => [&[first_byte, masked | 126][..], &(length as u16).to_be_bytes()].concat(),
            length => [&[first_byte, masked | 127][..], &(length as u64).to_be_bytes()].concat(),
        };
        let key = if self == Self::Server { &[0x37, 0xfa, 0x21, 0x3d][..] } else { &[] };
        frame.extend(key);
        frame.extend(apply_mask(payload, key));
        frame
    }
}

pub fn generate_response(test: &TestLoop, request: &[u8]) -> String {
    let server = test.accept_with(Options::new().layer(WebSocket::server()), MessageEcho);
    String::from_utf8(server.ask(request).into()).unwrap()
}

fn apply_mask(payload: &[u8], key: &[u8]) -> Vec<u8> {
    payload.iter().enumerate().map(|(index, byte)| byte ^ key.get(index % 4).unwrap_or(&0)).collect()
}

/// Consumes one frame. Returns its declared length and the available part of its payload.
fn take_payload(stream: &mut &[u8]) -> Option<(u64, Vec<u8>)> {
    let second_byte = *stream.split_off(..2)?.last()?;
    let mut read_integer =
        |width| Some(stream.split_off(..width)?.iter().fold(0, |n, byte| n << 8 | u64::from(*byte)));
    let length = match second_byte & !MASKED {
        126 => read_integer(2)?,
        127 => read_integer(8)?,
        length => length.into(),
    };
    let key = stream.split_off(..if second_byte & MASKED == 0 { 0 } else { 4 })?;
    Some((length, apply_mask(stream.split_off(..length.min(stream.len() as u64) as usize)?, key)))
}

/// The opcode and the payload of each frame, all of which must be complete and final.
#[track_caller]
pub fn parse_frames(mut stream: &[u8]) -> Vec<(u8, Vec<u8>)> {
    let mut frames = Vec::new();
    while let Some(&first_byte) = stream.first() {
        let (length, payload) = take_payload(&mut stream).expect("truncated frame header");
        assert_eq!((length, first_byte & 0xf0), (payload.len() as u64, FINAL));
        frames.push((first_byte & !FINAL, payload));
    }
    frames
}

/// Appends the replies of an echo handler for `stream` to `replies`, and returns the payload of its Close
/// frame without the reason. Returns `None` for a truncated stream.
fn run_model(
    side: TestedSide,
    limit: usize,
    stream: &mut &[u8],
    replies: &mut Vec<(u8, Vec<u8>)>,
) -> Option<Vec<u8>> {
    let code = |code: u16| Some(code.to_be_bytes().to_vec());
    let mut message: Option<(u8, Vec<u8>)> = None;
    loop {
        let &[first_byte, second_byte] = stream.first_chunk()?;
        let is_final = first_byte & FINAL != 0;
        let opcode = first_byte & !FINAL;
        let is_allowed = match opcode {
            CONTINUATION | TEXT | BINARY => true,
            CLOSE | PING | PONG => is_final && second_byte & !MASKED <= 125,
            _ => false,
        };
        if !is_allowed || (second_byte & MASKED != 0) != (side == TestedSide::Server) {
            return code(1002);
        }
        let (length, payload) = take_payload(stream)?;
        let is_complete = length == payload.len() as u64;
        match (opcode, &payload[..]) {
            (CLOSE | PING | PONG, _) if !is_complete => return None,
            (PING, _) => replies.push((PONG, payload)),
            (PONG, _) => {}
            (CLOSE, []) => return Some(Vec::new()),
            (CLOSE, [_]) => return code(1002),
            (CLOSE, &[high, low, ref reason @ ..]) => {
                return match u16::from_be_bytes([high, low]) {
                    ..1000 | 1004..=1006 | 1015..3000 | 5000.. => code(1002),
                    _ if str::from_utf8(reason).is_err() => code(1007),
                    valid => code(valid),
                };
            }
            _ if (opcode == CONTINUATION) != message.is_some() => return code(1002),
            _ => {
                let (kind, bytes) = message.get_or_insert((opcode, Vec::new()));
                if length > (limit - bytes.len()) as u64 {
                    return code(1009);
                }
                bytes.extend(payload);
                let is_last = is_final && is_complete;
                if *kind == TEXT && str::from_utf8(bytes).is_err_and(|e| is_last || e.error_len().is_some()) {
                    return code(1007);
                }
                replies.extend(message.take_if(|_| is_last));
            }
        }
    }
}

#[track_caller]
pub fn assert_matches_model(test: &TestLoop, side: TestedSide, limit: usize, chunks: &[&[u8]]) {
    let mut expected = Vec::new();
    let stream = chunks.concat();
    let mut rest = &stream[..];
    let close = run_model(side, limit, &mut rest, &mut expected);
    expected.extend(close.clone().map(|payload| (CLOSE, payload)));

    let peer = side.open(test, Options::new().max_input(limit), MessageEcho);
    chunks.iter().for_each(|chunk| peer.send(chunk));
    peer.half_close();
    let mut replies = parse_frames(&peer.read());
    replies.iter_mut().filter(|(opcode, _)| *opcode == CLOSE).for_each(|(_, payload)| payload.truncate(2));
    assert_eq!(replies, expected, "{side:?}, limit {limit}, {chunks:x?}");
    // Bytes after the peer's Close frame are not drained, and may cause a reset.
    if rest.is_empty() || !matches!(peer.close_reason(), Some(CloseReason::Peer)) {
        assert_eq!((peer.saw_eof(), peer.saw_reset()), (close.is_some(), close.is_none()));
    }
}
