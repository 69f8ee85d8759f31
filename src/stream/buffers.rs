//! The buffer pools that the connections of one loop share.

use std::sync::Arc;

use bytes::Bytes;

use super::output::OutputBuffer;
use super::recv::InputBuffer;
use crate::buffer::BufferPool;
use crate::counters::Counters;

#[derive(Default)]
pub(crate) struct Buffers {
    pub inputs: BufferPool<InputBuffer>,
    pub outputs: BufferPool<OutputBuffer>,
    /// Shared payloads that are no longer needed. Dropping them can run user code, so the caller drops them.
    pub released: Vec<Bytes>,
    pub counters: Arc<Counters>,
}
