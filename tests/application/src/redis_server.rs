//! A temporary Redis server on loopback.

use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, TcpListener};
use std::process::{Child, Command, Stdio};

pub struct RedisServer {
    pub address: SocketAddr,
    child: Child,
}

impl RedisServer {
    /// Redis cannot bind an ephemeral port, and another socket may take the chosen one first, so this
    /// retries.
    pub fn start() -> Self {
        (0..5).find_map(|_| Self::try_start()).expect("redis-server exited at startup in all 5 attempts")
    }

    fn try_start() -> Option<Self> {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let mut command = Command::new("redis-server");
        command.args(["--bind", "127.0.0.1", "--save", "", "--port", &address.port().to_string()]);
        let child = command.stdout(Stdio::piped()).spawn().expect("redis-server is installed");
        let mut server = Self { address, child };
        let mut log = BufReader::new(server.child.stdout.as_mut()?).lines().map_while(Result::ok);
        log.any(|line| line.contains("Ready to accept")).then_some(server)
    }
}

impl Drop for RedisServer {
    fn drop(&mut self) {
        _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
