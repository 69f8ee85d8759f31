//! The CPU cost of bulk transfers: a cached file compared with tokio and nginx, and the proxy's baseline.

use std::fs::{self, File};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{io, thread};

use anyhow::{Result, ensure};
use clap::Args;
use ringloop::{Backend, Conn, EventLoopGroup, FileSource, Handler};
use ringloop_load::connection::connect_tcp;
use ringloop_load::exchange::{Exchange, ExpectedReply, ReplyEnd};
use ringloop_load::round::{self, RoundConfig};
use ringloop_load::server::ServerSpec;
use ringloop_load::workload::{LoadPattern, Workload};
use rustix::pipe::{SpliceFlags, fcntl_setpipe_size, pipe, splice};
use tokio::io::AsyncReadExt;

use crate::experiment::{Experiment, Measure};
use crate::names::{self, TOKIO};
use crate::row::Target::Peer;
use crate::row::{CPU_PER_REQUEST, Row};
use crate::servers;

const NGINX: &str = "nginx";
const MIB: usize = 1 << 20;
const REQUEST: &[u8] = b"GET /file HTTP/1.1\r\nHost: localhost\r\n\r\n";
/// The same prefix as nginx's response, so that one client works for every server.
const FILE_PREFIX: &[u8] = b"HTTP/1.1 200 ";
const FILE_SUFFIX: &[u8] = b"\n-- the end --\n";

#[derive(Args)]
pub struct FileServerArgs {
    name: String,
    address: SocketAddr,
    file: PathBuf,
}

pub fn experiments() -> Vec<Experiment> {
    let has_nginx = Command::new(NGINX).arg("-v").output().is_ok();
    let file = |name, mebibytes| {
        let row = |against, ratio| {
            Row::new(
                format!("CPU per MiB of a cached file of {mebibytes} MiB, against {against}"),
                CPU_PER_REQUEST,
                Peer(ratio),
            )
        };
        let nginx = has_nginx.then(|| row(NGINX, 1.0).peers(&[NGINX]));
        let rows: Vec<_> = [row(TOKIO, 0.5).peers(&[TOKIO])].into_iter().chain(nginx).collect();
        Experiment::new(name, measure_downloads(mebibytes), rows)
    };
    vec![file("file-1m", 1), file("file-9m", 9)]
}

fn measure_downloads(mebibytes: usize) -> impl Measure {
    move |name: &str, config: &RoundConfig| {
        let program = std::env::current_exe()?;
        let directory = tempfile::tempdir()?;
        let file = directory.path().join("file");
        fs::write(
            &file,
            [FILE_PREFIX, &vec![b'x'; mebibytes * MIB - FILE_PREFIX.len() - FILE_SUFFIX.len()], FILE_SUFFIX]
                .concat(),
        )?;
        let command = |address: SocketAddr| {
            let mut command = if name == NGINX {
                build_nginx_command(address, directory.path())
            } else {
                Command::new(&program)
            };
            if name != NGINX {
                command.args(["file-service", name, &address.to_string()]).arg(&file);
            }
            command
        };
        let reply = ExpectedReply::Framed {
            prefix: FILE_PREFIX.into(),
            end: ReplyEnd::Delimiter(FILE_SUFFIX.into()),
        };
        let exchange = Exchange::repeating(REQUEST, reply);
        let workload = Workload {
            pattern: LoadPattern::Closed,
            connections: 4,
            depth: 1,
            exchange,
            probe: None,
            subscribe: None,
        };
        let server_spec = ServerSpec { command: &command, connect: &connect_tcp, has_counters: false };
        let mut sample = round::measure_round(&server_spec, &workload, config)?;
        sample.requests *= mebibytes as u64;
        let expects_io_uring = matches!(names::ringloop_settings(name), Some((Backend::IoUring, _)));
        ensure!(
            sample.uses_io_uring == expects_io_uring,
            "{name}: expected uses_io_uring={expects_io_uring}"
        );
        Ok(sample)
    }
}

/// If writing the configuration fails, nginx fails to start and reports that.
fn build_nginx_command(address: SocketAddr, directory: &Path) -> Command {
    let configuration = format!(
        "daemon off; master_process off; pid pid; events {{}} http {{ access_log off; sendfile on; tcp_nopush on; \
         keepalive_requests 1000000000; open_file_cache max=10; server {{ listen {address}; root .; }} }}"
    );
    let _ = fs::write(directory.join("nginx.conf"), configuration);
    let mut command = Command::new(NGINX);
    command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(directory);
    command
}

struct Download(FileSource);

impl Handler for Download {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        let requests = data.len() / REQUEST.len();
        (0..requests).for_each(|_| _ = conn.write_file(self.0.clone(), ..));
        requests * REQUEST.len()
    }
}

impl FileServerArgs {
    /// Runs in the child process, until it is killed.
    pub fn run(&self) -> Result<()> {
        if let Some((backend, wait)) = names::ringloop_settings(&self.name) {
            let group = EventLoopGroup::builder().loops(1).backend(backend).wait(wait).build()?;
            let file = FileSource::immutable(File::open(&self.file)?);
            group.listen(self.address, move || Download(file.clone()))?;
            return Ok(group.run_until_signal()?);
        }
        servers::tokio::serve(self.address, |mut stream| {
            let path = self.file.clone();
            async move {
                while stream.read_exact(&mut [0; REQUEST.len()]).await.is_ok() {
                    // `copy_buf` with a 256 KiB buffer, because the buffer of `copy` is small.
                    let mut file =
                        tokio::io::BufReader::with_capacity(256 << 10, tokio::fs::File::open(&path).await?);
                    tokio::io::copy_buf(&mut file, &mut stream).await?;
                }
                Ok(())
            }
        })
    }
}

/// A minimal `splice` proxy, with a thread and a pipe for each direction.
pub fn serve_splice_baseline(address: SocketAddr, upstream: SocketAddr) -> Result<()> {
    for client in TcpListener::bind(address)?.incoming() {
        let client = client?;
        let server = TcpStream::connect(upstream)?;
        for (from, to) in [(client.try_clone()?, server.try_clone()?), (server, client)] {
            thread::spawn(move || splice_all(&from, &to));
        }
    }
    Ok(())
}

fn splice_all(from: &TcpStream, to: &TcpStream) -> io::Result<()> {
    let (reader, writer) = pipe()?;
    fcntl_setpipe_size(&writer, MIB)?;
    to.set_nodelay(true)?;
    while let mut remaining @ 1.. = splice(from, None, &writer, None, MIB, SpliceFlags::empty())? {
        while remaining > 0 {
            remaining -= splice(&reader, None, to, None, remaining, SpliceFlags::empty())?;
        }
    }
    to.shutdown(Shutdown::Write)
}
