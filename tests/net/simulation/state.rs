//! The state of one simulation run, with a model of each connection as its handler and its peer observe it.

use std::cell::{Cell, OnceCell, RefCell};
use std::fs::File;
use std::ops::Range;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use fastrand::Rng;
use ringloop::{ConnId, Reply};

use crate::support::{create_temp_file, random_bytes};

const STREAM_LENGTH: usize = 2 * 1024 * 1024;
const STREAM_SPACING: usize = 1009;
pub const MAX_CONNECTIONS: usize = 12;

/// Each stream is a slice of this at a different offset, so a byte that is lost, duplicated or delivered to
/// the wrong connection is detected.
static RANDOM_DATA: LazyLock<Vec<u8>> =
    LazyLock::new(|| random_bytes(0, STREAM_LENGTH + 2 * MAX_CONNECTIONS * STREAM_SPACING));

static RANDOM_DATA_FILE: LazyLock<Arc<File>> = LazyLock::new(|| create_temp_file(&RANDOM_DATA));

/// Returns a file and the range in it that contains `bytes`, which must be a slice of [`RANDOM_DATA`].
pub fn get_file_range(bytes: &[u8]) -> (Arc<File>, Range<u64>) {
    let start = (bytes.as_ptr().addr() - RANDOM_DATA.as_ptr().addr()) as u64;
    (RANDOM_DATA_FILE.clone(), start..start + bytes.len() as u64)
}

/// One direction of a connection.
pub struct ByteStream {
    bytes: &'static [u8],
    pub produced: Cell<usize>,
    pub consumed: Cell<usize>,
}

impl ByteStream {
    fn new(index: usize) -> Rc<Self> {
        let bytes = &RANDOM_DATA[index * STREAM_SPACING..][..STREAM_LENGTH];
        Rc::new(Self { bytes, produced: Cell::new(0), consumed: Cell::new(0) })
    }

    /// Passes up to `length` more bytes to `write`, which returns whether it accepted them.
    pub fn produce(&self, length: usize, write: impl FnOnce(&'static [u8]) -> bool) {
        let start = self.produced.get();
        let bytes = &self.bytes[start..STREAM_LENGTH.min(start + length)];
        // Counted first, because writing can run the loop.
        self.produced.set(start + bytes.len());
        if !write(bytes) {
            self.produced.set(start);
        }
    }

    pub fn outstanding(&self) -> usize {
        self.produced.get() - self.consumed.get()
    }

    /// Asserts that `data` is the next part of the stream, and advances `consumed` by `count`.
    #[track_caller]
    pub fn consume(&self, data: &[u8], count: usize) {
        let start = self.consumed.get();
        let expected = &self.bytes[start..self.produced.get()];
        let matching = || expected.iter().zip(data).take_while(|(a, b)| a == b).count();
        assert!(
            expected.starts_with(data),
            "at offset {start}, {} of {} bytes match, and {} are outstanding",
            matching(),
            data.len(),
            expected.len()
        );
        self.consumed.set(start + count);
    }
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default)]
    pub struct ConnFlags: u32 {
        const OUTBOUND = 1;
        /// All its writes go through a `ConnHandle`.
        const USES_HANDLE = 1 << 1;
        const PAUSED_BY_HANDLER = 1 << 2;
        const WRITE_SHUT_DOWN = 1 << 3;
        const PANICKED = 1 << 4;
        const ABORTED = 1 << 5;

        const OPEN_NOTIFIED = 1 << 6;
        const UNWRITABLE_NOTIFIED = 1 << 7;
        const EOF_NOTIFIED = 1 << 8;
        const SHUTDOWN_NOTIFIED = 1 << 9;
        const CLOSE_NOTIFIED = 1 << 10;
        const DROPPED = 1 << 11;

        const CONNECT_PENDING = 1 << 12;
        const PEER_STALLED = 1 << 13;
        const PEER_SENT_EOF = 1 << 14;
        /// The peer has closed or reset, so output may be lost.
        const PEER_CLOSED = 1 << 15;

        /// Buffered input must be delivered again even if no more arrives.
        const REDELIVERY_PENDING = 1 << 16;

        const PEER_RESET = 1 << 17;
        /// The handler called `shutdown_write`, `finish` or a `close`.
        const CLOSED_EXPLICITLY = 1 << 18;
        const DRAINING = 1 << 19;
        /// At `on_close` the handler had failed, had more to stream or had a pending reply.
        const WAS_UNFINISHED = 1 << 20;
        /// The send queue can hold bytes that a layer added to the handler's.
        const HAS_OVERHEAD = 1 << 21;
        const REPLY_DROPPED = 1 << 22;
        /// The handler dropped a required reply, or left unconsumed input to the default `on_eof`.
        const LOST_DATA = 1 << 23;
    }
}

#[derive(Clone, Copy, Default)]
pub struct BufferLimits {
    pub input: usize,
    pub output: usize,
}

impl BufferLimits {
    pub const DEFAULT: Self = Self { input: 16 << 20, output: 256 << 20 };
}

pub struct ConnModel {
    pub id: OnceCell<ConnId>,
    pub input: Rc<ByteStream>,
    pub output: Rc<ByteStream>,
    /// The stream offset up to which input has been passed to `on_data`.
    pub delivered: Cell<usize>,
    pub need: Cell<usize>,
    /// The bits that its layers flip between the handler and the peer.
    pub flipped_bits: Cell<u8>,
    pub layer_count: Cell<usize>,
    /// The bytes written with `write_file`, which no memory limit counts.
    pub file_bytes: Cell<usize>,
    /// The number of flushes completed, and the number requested.
    pub flushes: Cell<(usize, usize)>,
    pub linked: Cell<Option<ConnId>>,
    /// The bytes that the handler still has to write whenever the connection is writable.
    pub stream_remaining: Cell<usize>,
    /// Each pending deferred reply holds a clone.
    pub pending_replies: Rc<()>,
    /// The value of `input.produced` at the first call of `drain`.
    pub input_at_drain: Cell<usize>,
    pub peer_closed_at: Cell<Option<Instant>>,
    pub limits: Cell<BufferLimits>,
    pub max_limits: Cell<BufferLimits>,
    flags: Cell<ConnFlags>,
}

impl ConnModel {
    pub fn has_flag(&self, any_of: ConnFlags) -> bool {
        self.flags.get().intersects(any_of)
    }

    pub fn set_flag(&self, flag: ConnFlags, value: bool) {
        self.flags.set(if value { self.flags.get() | flag } else { self.flags.get() - flag });
    }

    /// Whether all deliverable input has been passed to the handler.
    pub fn is_input_delivered(&self) -> bool {
        let is_delivered = self.delivered.get() == self.input.produced.get()
            && !self.has_flag(ConnFlags::REDELIVERY_PENDING);
        is_delivered
            || self.has_flag(ConnFlags::EOF_NOTIFIED)
            || self.input.outstanding() < self.need.get().max(1)
    }

    #[track_caller]
    pub fn set_flag_once(&self, flag: ConnFlags) {
        assert!(!self.has_flag(flag), "{flag:?} was set twice");
        self.set_flag(flag, true);
    }
}

pub struct PendingReply {
    pub reply: Reply<()>,
    pub model: Rc<ConnModel>,
    /// The connection accepted writes when it deferred this.
    pub is_required: bool,
}

/// The state that all connections of one run share.
pub struct SimulationState {
    random: RefCell<Rng>,
    pub models: RefCell<Vec<Rc<ConnModel>>>,
    pub replies: RefCell<Vec<PendingReply>>,
    /// How many more actions handlers may run. This bounds chains of callbacks that trigger each other.
    pub remaining_actions: Cell<usize>,
    pub is_in_callback: Cell<bool>,
    /// Every closure and shared buffer that the loop is given holds a clone.
    pub token: Arc<()>,
}

impl SimulationState {
    pub fn new(seed: u64) -> Rc<Self> {
        Rc::new(Self {
            random: Rng::with_seed(!seed).into(),
            models: RefCell::default(),
            replies: RefCell::default(),
            remaining_actions: Cell::new(0),
            is_in_callback: Cell::new(false),
            token: Arc::default(),
        })
    }

    /// Adds a connection's model. If its peer is a handler too, it shares the streams of `other_end`,
    /// swapped.
    pub fn add_model(&self, other_end: Option<&ConnModel>) -> Rc<ConnModel> {
        let index = self.models.borrow().len();
        let model = Rc::new(ConnModel {
            id: OnceCell::new(),
            input: other_end.map_or_else(|| ByteStream::new(2 * index), |other| other.output.clone()),
            output: other_end.map_or_else(|| ByteStream::new(2 * index + 1), |other| other.input.clone()),
            delivered: Cell::new(0),
            need: Cell::new(0),
            flipped_bits: Cell::new(0),
            layer_count: Cell::new(0),
            file_bytes: Cell::new(0),
            flushes: Cell::default(),
            linked: Cell::new(None),
            stream_remaining: Cell::new(0),
            pending_replies: Rc::default(),
            input_at_drain: Cell::new(0),
            peer_closed_at: Cell::new(None),
            limits: Cell::new(BufferLimits::DEFAULT),
            max_limits: Cell::default(),
            flags: Cell::default(),
        });
        model.set_flag(ConnFlags::USES_HANDLE, self.one_in(6));
        self.models.borrow_mut().push(model.clone());
        model
    }

    /// Sends, cancels or drops the latest deferred reply.
    pub fn resolve_reply(&self) {
        let Some(PendingReply { reply, model, is_required }) = self.replies.borrow_mut().pop() else {
            return;
        };
        match self.random_below(16) {
            0 => {
                model.set_flag(ConnFlags::REPLY_DROPPED, true);
                model.set_flag(ConnFlags::LOST_DATA, is_required || model.has_flag(ConnFlags::LOST_DATA));
                drop(reply);
            }
            1..4 => reply.cancel(),
            _ => reply.send(()),
        }
    }

    pub fn cancel_replies(&self) {
        self.replies.take().into_iter().for_each(|pending| pending.reply.cancel());
    }

    pub fn random_model(&self) -> Rc<ConnModel> {
        let models = self.models.borrow();
        models[self.random_below(models.len())].clone()
    }

    pub fn random_below(&self, limit: usize) -> usize {
        self.random.borrow_mut().usize(..limit)
    }

    pub fn one_in(&self, cases: usize) -> bool {
        self.random_below(cases) == 0
    }

    /// Returns a log-uniform random size below `1 << bits`.
    pub fn random_size(&self, bits: usize) -> usize {
        self.random_below(1 << self.random_below(bits + 1))
    }
}
