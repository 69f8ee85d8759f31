//! The sink for a layer's encoded output.

use std::ops::Range;
use std::{fmt, io, mem};

use bytes::Bytes;

use super::output::{MIN_DIRECT_SEND_LEN, MIN_SHARED_LEN, OutputBuffer};

/// The origin of the bytes being encoded, which determines whether they can be forwarded without a copy.
#[derive(Clone, Copy, Default)]
pub(super) enum EncodeSource<'a> {
    #[default]
    Other,
    Shared(&'a Bytes),
    /// The caller's slice, which is valid until its write call returns.
    Borrowed(&'a [u8]),
}

impl<'a> EncodeSource<'a> {
    #[inline]
    pub fn borrowed_slice(self, borrowed_range: Range<usize>) -> &'a [u8] {
        if let Self::Borrowed(bytes) = self { &bytes[borrowed_range] } else { &[] }
    }
}

/// The sink through which a [`Layer`](super::Layer) writes to the layer below it, or to the socket. It implements
/// [`io::Write`].
pub struct Outbound<'a> {
    output: &'a mut OutputBuffer,
    source: EncodeSource<'a>,
    /// The range of a borrowed `source` that logically follows `output`, and has not been copied.
    borrowed_range: Range<usize>,
}

impl<'a> Outbound<'a> {
    #[inline]
    pub(super) fn new(output: &'a mut OutputBuffer, source: EncodeSource<'a>) -> Self {
        Self { output, source, borrowed_range: 0..0 }
    }

    /// Returns the range of `source` that was written last and has not been copied.
    #[inline]
    pub(super) fn into_borrowed_range(self) -> Range<usize> {
        self.borrowed_range
    }

    /// Writes `data`. A large subslice of the bytes being encoded is forwarded without a copy where possible.
    #[inline]
    pub fn write(&mut self, data: &[u8]) {
        self.copy_borrowed_range();
        match self.source {
            EncodeSource::Shared(bytes)
                if data.len() >= MIN_SHARED_LEN && offset_in(bytes, data).is_some() =>
            {
                self.output.push_shared(bytes.slice_ref(data));
            }
            EncodeSource::Borrowed(bytes) if data.len() >= MIN_DIRECT_SEND_LEN => {
                match offset_in(bytes, data) {
                    Some(start) => self.borrowed_range = start..start + data.len(),
                    None => self.output.push_copy(data),
                }
            }
            _ => self.output.push_copy(data),
        }
    }

    /// Writes a copy of `data`, and returns the copy for modification in place.
    #[inline]
    pub fn write_mut(&mut self, data: &[u8]) -> &mut [u8] {
        self.copy_borrowed_range();
        self.output.push_copy_mut(data)
    }

    /// Writes `length` zero bytes, and returns them to be overwritten.
    #[inline]
    pub fn write_zeroes(&mut self, length: usize) -> &mut [u8] {
        self.copy_borrowed_range();
        self.output.push_zeroes(length)
    }

    #[inline]
    fn copy_borrowed_range(&mut self) {
        if !self.borrowed_range.is_empty() {
            self.output.push_copy(self.source.borrowed_slice(mem::take(&mut self.borrowed_range)));
        }
    }
}

#[inline]
fn offset_in(whole: &[u8], part: &[u8]) -> Option<usize> {
    let start = part.as_ptr().addr().checked_sub(whole.as_ptr().addr())?;
    (start + part.len() <= whole.len()).then_some(start)
}

impl io::Write for Outbound<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        Outbound::write(self, data);
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Outbound<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbound").finish_non_exhaustive()
    }
}
