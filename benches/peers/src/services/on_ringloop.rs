//! The services as handlers, with default settings.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use ringloop::{
    Backend, Broadcast, Bytes, Conn, Datagram, DatagramHandler, EventLoopGroup, Handler, Options, Udp, Wait,
};

use super::{Endpoints, MESSAGE_SIZE, Service, bind_readiness_port};
use crate::echo::Echo;

pub struct DatagramEcho;

impl DatagramHandler for DatagramEcho {
    fn on_datagram(&mut self, socket: &Udp, datagram: Datagram<'_>) {
        socket.send_to(datagram.data, datagram.from).ok();
    }
}

struct Subscriber(Broadcast);

impl Handler for Subscriber {
    fn on_open(&mut self, conn: &mut Conn<'_>) {
        self.0.subscribe(conn);
    }

    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        for message in data.chunks_exact(MESSAGE_SIZE) {
            self.0.publish_from(conn, Bytes::copy_from_slice(message));
        }
        data.len() - data.len() % MESSAGE_SIZE
    }
}

/// Builds the proxy example in this executable's directory. `cargo build` builds it, but `cargo run` does
/// not.
pub fn build_proxy() -> Result<()> {
    if env::var_os("CARGO").is_none() {
        return Ok(());
    }
    let program = env::current_exe()?;
    let target = program.ancestors().nth(2).context("the executable is not in a Cargo target directory")?;
    let profile = if cfg!(debug_assertions) { "dev" } else { "release" };
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--quiet", "--bin", "proxy", "--profile", profile, "--target-dir"]).arg(target);
    ensure!(
        cargo.current_dir(env!("CARGO_MANIFEST_DIR")).status()?.success(),
        "cannot build the proxy example"
    );
    Ok(())
}

/// Serves for as long as the returned group lives. The proxy example replaces this process, and has
/// a loop for each CPU that it may use.
pub fn start(
    service: Service,
    endpoints: &Endpoints,
    backend: Backend,
    wait: Wait,
) -> Result<EventLoopGroup> {
    let group = EventLoopGroup::builder().loops(1).backend(backend).wait(wait).build()?;
    match service {
        Service::Tls => {
            group.listen_with(
                endpoints.address,
                Options::new().tls_server(ringloop_load::tls::build_self_signed_config()?),
                || Echo,
            )?;
        }
        Service::Udp => {
            group.bind_udp(endpoints.address, || DatagramEcho)?;
            bind_readiness_port(endpoints)?;
        }
        Service::Unix => {
            group.listen(endpoints.socket_path(), || Echo)?;
            bind_readiness_port(endpoints)?;
        }
        Service::Proxy => {
            let mut proxy = Command::new(env::current_exe()?.with_file_name("proxy"));
            proxy.args([endpoints.address.to_string(), endpoints.upstream.to_string()]);
            proxy.env("RINGLOOP_BACKEND", backend.to_string()).env("RINGLOOP_WAIT", wait.to_string());
            return Err(proxy.exec())
                .context("cannot run the proxy example; `cargo build --release` builds it");
        }
        Service::Broadcast => {
            let broadcast_channel = Broadcast::new();
            group.listen(endpoints.address, move || Subscriber(broadcast_channel.clone()))?;
        }
    }
    Ok(group)
}
