//! The server under test: the plain echo handler that a user would write.
//!
//! `benches/peers` includes this file, so that both programs measure the same server.

use anyhow::Result;
use ringloop::{Backend, Conn, EventLoopGroup, Handler, Wait};
use ringloop_load::counters::SYSTEM_CALLS;

pub struct Echo;

impl Handler for Echo {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        conn.write(data);
        data.len()
    }
}

pub fn build_group(backend: Backend, wait: Wait, loops: usize) -> Result<EventLoopGroup> {
    Ok(EventLoopGroup::builder().loops(loops).backend(backend).wait(wait).build()?)
}

pub fn read_counters(group: &EventLoopGroup) -> Vec<(&'static str, u64)> {
    vec![(SYSTEM_CALLS, group.metrics().system_calls)]
}
