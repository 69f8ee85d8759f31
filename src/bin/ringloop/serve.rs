//! The built-in server that `bench` starts.

use std::net::SocketAddr;

use anyhow::Result;
use clap::Args;
use ringloop::{Backend, Broadcast, BroadcastOptions, Conn, EventLoopGroup, Handler, Options, Wait};
use ringloop_load::{counters, tls};

use crate::echo::{self, Echo};

#[derive(Args)]
pub struct ServeArgs {
    address: SocketAddr,
    backend: Backend,
    wait: Wait,
    loops: usize,
    #[arg(long)]
    tls: bool,
    #[arg(long)]
    fan_out: bool,
}

/// Subscribes the connection on its first read, and publishes all later input.
struct Subscriber(Broadcast);

impl Handler for Subscriber {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        if self.0.subscribe(conn) {
            conn.write(b"+");
        } else {
            self.0.publish_from(conn, data.to_vec());
        }
        data.len()
    }
}

impl ServeArgs {
    /// Serves until standard input closes.
    pub fn run(&self) -> Result<()> {
        let group = echo::build_group(self.backend, self.wait, self.loops)?;
        self.listen(&group)?;
        counters::serve_queries(|| echo::read_counters(&group))
    }

    fn listen(&self, group: &EventLoopGroup) -> Result<()> {
        let options = if self.tls {
            Options::new().tls_server(tls::build_self_signed_config()?)
        } else {
            Options::new()
        };
        if self.fan_out {
            // The client bounds the send queues: it waits for every delivery before it publishes again.
            let broadcast = Broadcast::with_options(BroadcastOptions::new().max_backlog(usize::MAX));
            group.listen_with(self.address, options, move || Subscriber(broadcast.clone()))?;
        } else {
            group.listen_with(self.address, options, || Echo)?;
        }
        Ok(())
    }
}
