//! A minimal echo server on epoll: one receive and one send per request.
//!
//! It has no backpressure: a send blocks the whole server until the client has read.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsRawFd;

use anyhow::Result;
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, RecvFlags};

use super::{BUFFER_SIZE, IdleMode};

const LISTENER: u64 = u64::MAX;

pub fn serve(address: SocketAddr, idle_mode: IdleMode) -> Result<()> {
    let listener = super::listen(address)?;
    let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    epoll::add(&poller, &listener, EventData::new_u64(LISTENER), EventFlags::IN)?;
    let timeout = (idle_mode == IdleMode::Spin).then(Timespec::default);
    let mut streams_by_fd: Vec<Option<TcpStream>> = Vec::new();
    let mut events = Vec::with_capacity(1024);
    let mut buffer = vec![0; BUFFER_SIZE];
    loop {
        retry_on_intr(|| epoll::wait(&poller, spare_capacity(&mut events), timeout.as_ref()))?;
        for key in events.drain(..).map(|event| event.data.u64()) {
            if key == LISTENER {
                let stream = TcpStream::from(net::accept(&listener)?);
                let fd = stream.as_raw_fd() as usize;
                epoll::add(&poller, &stream, EventData::new_u64(fd as u64), EventFlags::IN | EventFlags::ET)?;
                streams_by_fd.resize_with(streams_by_fd.len().max(fd + 1), || None);
                streams_by_fd[fd] = Some(stream);
            } else {
                streams_by_fd[key as usize].take_if(|stream| !echo(stream, &mut buffer));
            }
        }
    }
}

/// Echoes the available input, and returns whether the connection is still open.
fn echo(mut stream: &TcpStream, buffer: &mut [u8]) -> bool {
    loop {
        let len = match net::recv(stream, &mut *buffer, RecvFlags::DONTWAIT) {
            Ok((len, _)) => len,
            Err(error) => return error == Errno::AGAIN,
        };
        if len == 0 || stream.write_all(&buffer[..len]).is_err() {
            return false;
        }
        if len < buffer.len() {
            return true;
        }
    }
}
