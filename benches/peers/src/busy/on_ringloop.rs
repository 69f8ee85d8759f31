//! The busy server as handlers on one loop, with default settings.

use std::time::Instant;

use anyhow::Result;
use ringloop::{Backend, Broadcast, Bytes, Conn, EventLoopGroup, Handler, Idle, IdleKind, Options, Wait};

use super::{Burst, BusyServerArgs, DOWNLOAD_SIZE, MESSAGE_SIZE, compute_reply, idle_deadline};
use crate::echo::Echo;
use crate::services::DatagramEcho;

#[derive(Clone)]
struct BackgroundLoad {
    burst: Burst,
    broadcast_channel: Broadcast,
    download: Bytes,
}

impl Handler for BackgroundLoad {
    fn on_open(&mut self, conn: &mut Conn<'_>) {
        match self.burst {
            Burst::FanOut => _ = self.broadcast_channel.subscribe(conn),
            Burst::Timeouts => {
                let period = idle_deadline().saturating_duration_since(Instant::now());
                conn.set_options(Options::new().idle(IdleKind::Read, period)).ok();
            }
            _ => {}
        }
        conn.write(&[0]);
    }

    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        let requests = data.chunks_exact(MESSAGE_SIZE);
        match self.burst {
            Burst::FanOut => {
                requests.for_each(|message| _ = self.broadcast_channel.publish_from(conn, message.to_vec()))
            }
            Burst::Pipelines => requests.for_each(|request| _ = conn.write(&compute_reply(request))),
            Burst::Downloads => {
                data.iter().for_each(|_| _ = conn.write_shared(self.download.clone()));
                return data.len();
            }
            _ => return data.len(),
        }
        data.len() - data.len() % MESSAGE_SIZE
    }

    fn on_idle(&mut self, conn: &mut Conn<'_>, _: Idle) {
        conn.close();
    }
}

/// Serves for as long as the returned group lives.
pub fn start(args: &BusyServerArgs, backend: Backend, wait: Wait) -> Result<EventLoopGroup> {
    let group = EventLoopGroup::builder().loops(1).backend(backend).wait(wait).build()?;
    match args.burst {
        Burst::Datagrams => _ = group.bind_udp(args.load_address, || DatagramEcho)?,
        Burst::Handshakes => {
            group.listen_with(args.load_address, Options::new().tls_server(args.tls_config()?), || Echo)?;
        }
        burst => {
            let handler = BackgroundLoad {
                burst,
                broadcast_channel: Broadcast::new(),
                download: vec![1; DOWNLOAD_SIZE].into(),
            };
            group.listen(args.load_address, move || handler.clone())?;
        }
    }
    group.listen(args.probe_address, || Echo)?;
    Ok(group)
}
