//! Messages, for connections whose layer preserves message boundaries.

use std::any::TypeId;
use std::sync::OnceLock;

use bytes::Bytes;

/// The type of a message's payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MessageKind {
    /// UTF-8.
    Text,
    /// Any bytes.
    Binary,
}

/// A whole message and its kind. A `&str` converts into a text message, and bytes into a binary one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message<'a> {
    kind: MessageKind,
    bytes: &'a [u8],
}

impl<'a> Message<'a> {
    #[inline]
    pub(crate) fn new(kind: MessageKind, bytes: &'a [u8]) -> Self {
        Self { kind, bytes }
    }

    /// Whether it is text or binary.
    #[inline]
    pub fn kind(self) -> MessageKind {
        self.kind
    }

    /// Its contents, whatever its kind.
    #[inline]
    pub fn as_bytes(self) -> &'a [u8] {
        self.bytes
    }

    /// Its contents, if it is text.
    pub fn as_text(self) -> Option<&'a str> {
        if self.kind == MessageKind::Text { str::from_utf8(self.bytes).ok() } else { None }
    }
}

macro_rules! message_from {
    ($kind:ident: $($source:ty),+) => {$(
        impl<'a> From<&'a $source> for Message<'a> {
            fn from(contents: &'a $source) -> Self {
                Self::new(MessageKind::$kind, contents.as_ref())
            }
        }
    )+};
}

message_from!(Text: str, String);
message_from!(Binary: [u8], Vec<u8>, Bytes);

impl<'a, const N: usize> From<&'a [u8; N]> for Message<'a> {
    fn from(contents: &'a [u8; N]) -> Self {
        Self::new(MessageKind::Binary, contents)
    }
}

/// How a layer that preserves message boundaries treats a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WriteUnit {
    /// Bytes that may be merged with adjacent writes.
    Stream,
    /// One message, whose kind the layer chooses.
    UntypedMessage,
    Message(MessageKind),
}

/// A layer's type and its [`encoding_key`](super::Layer::encoding_key).
pub(super) type EncodingKey = (TypeId, u32);

/// One message for many connections. It caches the encoding of the first layer that encodes it.
pub(crate) struct SharedMessage {
    payload: Bytes,
    encoded: OnceLock<(EncodingKey, Vec<Bytes>)>,
}

impl SharedMessage {
    pub fn new(payload: Bytes) -> Self {
        Self { payload, encoded: OnceLock::new() }
    }

    #[inline]
    pub fn payload(&self) -> &Bytes {
        &self.payload
    }

    /// The cached encoding, if it was made with `key` and is contiguous.
    #[inline]
    pub(super) fn get_contiguous_encoding(&self, key: EncodingKey) -> Option<&[u8]> {
        let [chunk] = self.get_or_encode(key, || None)? else { return None };
        Some(chunk)
    }

    /// Returns `None` if `encode` fails, or the message has been encoded under another key.
    #[inline]
    pub(super) fn get_or_encode(
        &self,
        key: EncodingKey,
        encode: impl FnOnce() -> Option<Vec<Bytes>>,
    ) -> Option<&[Bytes]> {
        if self.encoded.get().is_none() {
            let _ = self.encoded.set((key, encode()?));
        }
        self.encoded.get().filter(|(first, _)| *first == key).map(|(_, chunks)| &chunks[..])
    }
}
