//! Test data in which each byte depends on its offset, so that reordered or misrouted data is detected.

use std::ops::Range;
use std::sync::LazyLock;

use axum::body::Bytes;
use futures_util::{Stream, StreamExt, stream};
use tonic::Status;

pub const CHUNK_LEN: usize = 32 * 1024;
pub const MAX_CHUNK_LEN: usize = 3 * 1024 * 1024;
/// A prime, so that it divides no frame or window size.
const PERIOD: usize = 251;

static PATTERN: LazyLock<Bytes> = LazyLock::new(|| {
    let period: Vec<u8> = (0..PERIOD as u8).collect();
    period.repeat(MAX_CHUNK_LEN.div_ceil(PERIOD) + 1).into()
});

/// The `len` bytes at `offset`. `len` is at most `MAX_CHUNK_LEN`.
pub fn get_chunk(offset: usize, len: usize) -> Bytes {
    PATTERN.slice(offset % PERIOD..offset % PERIOD + len)
}

pub fn generate_chunks(range: Range<usize>, chunk_len: usize) -> impl Stream<Item = Bytes> {
    let end = range.end;
    stream::iter(range.step_by(chunk_len)).map(move |offset| get_chunk(offset, chunk_len.min(end - offset)))
}

/// Reads `chunks` to the end, compares them with the data at `start`, and returns their total length.
pub async fn verify_chunks(
    start: usize,
    mut chunks: impl Stream<Item = Result<Bytes, Status>> + Unpin,
) -> Result<usize, Status> {
    let mut offset = start;
    while let Some(chunk) = chunks.next().await {
        for actual in chunk?.chunks(CHUNK_LEN) {
            if actual != get_chunk(offset, actual.len()) {
                return Err(Status::data_loss(format!("unexpected data at offset {offset}")));
            }
            offset += actual.len();
        }
    }
    Ok(offset - start)
}
