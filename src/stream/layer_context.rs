//! The values that a layer stack and its connection exchange.

use super::buffers::Buffers;
use super::inbound::Addresses;
use super::reason::CloseReason;
use super::recv::RecvState;
use super::send_queue::SendQueue;

/// How the input has ended.
pub(super) enum InputEnd {
    Eof,
    /// Ended by an error that is recorded separately.
    Aborted,
    Failed(CloseReason),
}

/// The connection state that the stack accesses, and the results for the connection to apply.
pub(super) struct LayerContext<'a> {
    pub wire: &'a mut SendQueue,
    pub recv: &'a mut RecvState,
    pub buffers: &'a mut Buffers,
    pub max_input: usize,
    pub report: LayerReport,
}

#[derive(Default)]
pub(super) struct LayerReport {
    pub input_end: Option<InputEnd>,
    /// A layer has panicked, or could not encode.
    pub failure: Option<CloseReason>,
    /// The number of bytes dropped without being encoded.
    pub dropped: usize,
    /// The number of flushes that completed.
    pub flushes: usize,
    pub addresses: Option<Addresses>,
}

impl LayerReport {
    #[inline]
    pub fn is_empty(&self) -> bool {
        matches!(self, Self { input_end: None, failure: None, dropped: 0, flushes: 0, addresses: None })
    }
}
