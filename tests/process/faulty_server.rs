//! Servers with an injected fault, for the CLI tests. Each is this test binary, running only [`run`].

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{env, thread};

/// The request that the `stall` fault delays: after the warm-up, and early in the measured second.
const STALLED_REQUEST: usize = 400;

/// Returns the value of `--exec`.
pub fn faulty_server_command(fault: &str) -> String {
    let program = env::current_exe().unwrap();
    // The `exit` stops the shell from using `exec`, so the server is a grandchild of the CLI.
    format!("ADDRESS={{addr}} FAULT={fault} {program:?} --ignored --exact process::faulty_server::run; exit")
}

#[test]
#[ignore = "the server that other tests start"]
fn run() {
    let (Ok(address), Ok(fault)) = (env::var("ADDRESS"), env::var("FAULT")) else { return };
    let listener = TcpListener::bind(address).unwrap();
    // The test detects this process's exit by EOF on this connection.
    let _liveness_socket =
        env::var("LIVENESS_ADDRESS").ok().map(|address| TcpStream::connect(address).unwrap());
    for stream in listener.incoming() {
        let fault = fault.clone();
        thread::spawn(move || serve(stream?, &fault));
    }
}

fn serve(mut stream: TcpStream, fault: &str) -> io::Result<()> {
    static REQUESTS: AtomicUsize = AtomicUsize::new(0);
    stream.set_nodelay(true)?;
    match fault {
        "hello" => expect_hello(&mut stream)?,
        "http" => return serve_http(&stream),
        "http-reset" => {
            // It reads two requests for `/`. Closing with others unread resets the connection.
            return ["", "Connection: close\r\n"].into_iter().try_for_each(|header| {
                stream.read_exact(&mut [0; 48])?;
                stream.write_all(format!("HTTP/1.1 204 OK\r\n{header}\r\n").as_bytes())
            });
        }
        _ => {}
    }
    let mut buffer = [0; 4096];
    while let len @ 1.. = stream.read(&mut buffer)? {
        let request = &mut buffer[..len];
        match fault {
            "delay" => thread::sleep(Duration::from_millis(1)),
            "stall" if REQUESTS.fetch_add(1, Ordering::Relaxed) == STALLED_REQUEST => {
                thread::sleep(Duration::from_millis(100));
            }
            "corrupt" => request[len - 1] ^= 1,
            "silent" => continue,
            "close" => break,
            "pong" => {
                stream.write_all(&b"+PONG\r\n".repeat(request.lines().count()))?;
                continue;
            }
            _ => {}
        }
        stream.write_all(request)?;
    }
    Ok(())
}

/// Fails unless the first read is exactly one hello, with an index not seen before.
fn expect_hello(stream: &mut TcpStream) -> io::Result<()> {
    static SEEN: Mutex<BTreeSet<[u8; 64]>> = Mutex::new(BTreeSet::new());
    let mut hello = [0; 64];
    let length = stream.read(&mut hello)?;
    if length != 11 || !hello.starts_with(b"I 0") || !SEEN.lock().unwrap().insert(hello) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    stream.write_all(b"wel").and_then(|()| stream.write_all(b"come!"))
}

/// Replies to three requests for `/ok`, each with a different body framing, and closes.
fn serve_http(mut stream: &TcpStream) -> io::Result<()> {
    let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
    for response in [
        "Content-Length: 2\r\n\r\nok",
        "Transfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n",
        "Connection: close\r\n\r\nok",
    ] {
        let head: Vec<_> = lines.by_ref().take_while(|line| !line.is_empty()).collect();
        let status =
            if head.first().is_some_and(|line| line == "GET /ok HTTP/1.1") { "200 OK" } else { "404 No" };
        stream.write_all(format!("HTTP/1.1 {status}\r\n{response}").as_bytes())?;
    }
    stream.shutdown(std::net::Shutdown::Write)?;
    lines.for_each(drop);
    Ok(())
}
