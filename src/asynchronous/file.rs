//! Sending a file through a stream.

use std::future::poll_fn;
use std::io;
use std::ops::RangeBounds;
use std::task::Context;

use super::halves::WriteHalf;
use super::stream::Stream;
use crate::FileSource;

impl WriteHalf {
    /// Sends `range` of `file` after what has been written, as [`Conn::write_file`](crate::Conn::write_file) does. Like a `write`,
    /// it returns once the bytes are queued.
    ///
    /// # Errors
    /// As for a `write`, and as for [`Conn::write_file`](crate::Conn::write_file).
    ///
    /// # Cancel safety
    /// If the future is dropped, nothing of the file is sent.
    pub async fn write_file(
        &mut self,
        file: impl Into<FileSource>,
        range: impl RangeBounds<u64> + Clone,
    ) -> io::Result<()> {
        let file: FileSource = file.into();
        let poll = move |context: &mut Context<'_>| {
            self.poll_write_with(context, |conn| Some(conn.write_file(file.clone(), range.clone())))
        };
        Ok(poll_fn(poll).await??)
    }
}

impl Stream {
    /// [`WriteHalf::write_file`].
    ///
    /// # Errors
    /// As for that.
    pub async fn write_file(
        &mut self,
        file: impl Into<FileSource>,
        range: impl RangeBounds<u64> + Clone,
    ) -> io::Result<()> {
        self.split_mut().1.write_file(file, range).await
    }
}
