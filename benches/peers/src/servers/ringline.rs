//! ringline with one worker, sending replies straight from its receive buffers.

use std::net::SocketAddr;

use anyhow::{Result, anyhow};
use ringline::{AsyncEventHandler, ConfigBuilder, ConnCtx, ParseResult, RinglineBuilder};

struct RinglineEcho;

impl AsyncEventHandler for RinglineEcho {
    fn on_accept(&self, conn: ConnCtx) -> impl Future<Output = ()> + 'static {
        // Consuming nothing would stall the connection, so a failed send drops the data. The load generator
        // detects the missing bytes.
        let echo = move |data: &[u8]| {
            if let Err(error) = conn.forward_recv_buf(data) {
                eprintln!("cannot send: {error}");
            }
            ParseResult::Consumed(data.len())
        };
        async move { while conn.with_data(echo).await > 0 {} }
    }

    fn create_for_worker(_: usize) -> Self {
        Self
    }
}

pub fn serve(address: SocketAddr) -> Result<()> {
    let config = ConfigBuilder::new()
        .workers(1)
        .pin_to_core(false)
        .backlog(super::BACKLOG)
        .sq_entries(4096)
        .recv_buffer(1024, 16 << 10)
        .send_pool(8192, 16 << 10)
        .build()?;
    let (_running, workers) = RinglineBuilder::new(config).bind(address).launch::<RinglineEcho>()?;
    for worker in workers {
        worker.join().map_err(|_| anyhow!("a worker panicked"))??;
    }
    Ok(())
}
