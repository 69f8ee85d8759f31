//! Measures the application on tokio's `current_thread` and on one loop of each backend, in interleaved
//! rounds.
//!
//! ```text
//! compare [--rounds N] [PATH...]
//! ```
//!
//! The server has CPU 0. The client, Redis and the upstream service share CPU 1. It needs `wrk`, `h2load` and
//! `redis-server`. A path that begins with `h2:` is requested over HTTP/2.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, io};

use application::{Host, RedisServer, RunningServer, Services};
use ringloop::Backend;

const HOSTS: [&str; 3] = ["tokio", "io_uring", "epoll"];
const PATHS: [&str; 4] = ["/", "/count/hits", "/reqwest", "h2:/"];
const ROUND_TRIP_DURATION: Duration = Duration::from_millis(200);

/// This executable as a child server, which exits at EOF on stdin.
struct Server {
    child: Child,
    address: SocketAddr,
}

impl Server {
    fn start(host: &str, cpu: &str, redis: SocketAddr, upstream: SocketAddr) -> Self {
        let mut command = Command::new("taskset");
        command.args(["-c", cpu]).arg(env::current_exe().unwrap());
        command.args(["--serve", host, &redis.to_string(), &upstream.to_string()]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { child, address: line.parse().unwrap() }
    }

    /// The CPU microseconds and the context switches of all its threads.
    fn read_usage(&self) -> [f64; 2] {
        let mut usage = [0.0; 2];
        for thread in fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap() {
            let read =
                |name| fs::read_to_string(thread.as_ref().unwrap().path().join(name)).unwrap_or_default();
            let number = |text: Option<&str>| text.and_then(|text| text.parse().ok()).unwrap_or(0.0);
            usage[0] += number(read("schedstat").split(' ').next()) / 1000.0;
            for line in read("status").lines().filter(|line| line.contains("ctxt_switches")) {
                usage[1] += number(line.split_whitespace().last());
            }
        }
        usage
    }

    /// `load` returns a measured value and its request count. Returns that value and the usage per request.
    fn measure(&self, load: impl FnOnce() -> (f64, f64)) -> [f64; 3] {
        let before = self.read_usage();
        let (value, requests) = load();
        let after = self.read_usage();
        [value, (after[0] - before[0]) / requests, (after[1] - before[1]) / requests]
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.child.wait();
    }
}

fn serve(host: &str, redis: &str, upstream: &str) {
    let on_one_loop = |backend: Backend| Host::Ringloop { backend, loops: 1 };
    let host = if host == "tokio" { Host::Tokio } else { on_one_loop(host.parse().unwrap()) };
    let services = Services {
        redis: redis.parse().unwrap(),
        upstream: upstream.parse().unwrap(),
        files: "/dev/null".into(),
    };
    let server = RunningServer::start(host, services);
    println!("{}", server.address);
    _ = io::copy(&mut io::stdin(), &mut io::sink());
    server.stop().join().unwrap();
}

/// One request at a time. Returns the median in microseconds, and the count.
fn measure_round_trips(address: SocketAddr, path: &str) -> (f64, f64) {
    let mut client = TcpStream::connect(address).unwrap();
    let request = format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n");
    let start_time = Instant::now();
    let mut times = Vec::new();
    let mut response = [0; 1024];
    while start_time.elapsed() < ROUND_TRIP_DURATION {
        let sent = Instant::now();
        client.write_all(request.as_bytes()).unwrap();
        let length = client.read(&mut response).unwrap();
        times.push(sent.elapsed().as_secs_f64() * 1e6);
        let response = &response[..length];
        assert!(
            response.starts_with(b"HTTP/1.1 200") && !response.ends_with(b"\n"),
            "{}",
            response.escape_ascii()
        );
    }
    let count = times.len() as f64;
    (median(times), count)
}

/// Uses 64 connections. Returns the requests per second, and the request count.
fn run_wrk(address: SocketAddr, path: &str) -> (f64, f64) {
    let wrk = Command::new("wrk").args(["-t1", "-c64", "-d1s", &format!("http://{address}{path}")]).output();
    let report = String::from_utf8(wrk.expect("wrk is installed").stdout).unwrap();
    assert!(!report.contains("Non-2xx") && !report.contains("errors"), "{report}");
    let parse_number_near = |marker| {
        let line = report.lines().find(|line| line.contains(marker)).unwrap();
        line.split_whitespace().find_map(|word| word.parse().ok()).unwrap()
    };
    (parse_number_near("Requests/sec"), parse_number_near("requests in"))
}

/// Uses HTTP/2. Returns the median latency in microseconds, the requests per second, and the request count.
fn run_h2load(
    address: SocketAddr,
    path: &str,
    connections: usize,
    streams: usize,
    time: Duration,
) -> [f64; 3] {
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut command = Command::new("h2load");
    command.args([format!("-c{connections}"), format!("-m{streams}"), format!("-D{}ms", time.as_millis())]);
    command.arg("--log-file").arg(log.path()).arg(format!("http://{address}{path}"));
    let report = String::from_utf8(command.output().expect("h2load is installed").stdout).unwrap();
    assert!(report.contains(" 0 failed, 0 errored"), "{report}");
    let micros = |line: &str| line.split('\t').nth(2).unwrap().parse().unwrap();
    let times: Vec<_> = fs::read_to_string(log).unwrap().lines().map(micros).collect();
    let count = times.len() as f64;
    [median(times), count / time.as_secs_f64(), count]
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    let (rounds, paths) = match arguments[..] {
        ["--serve", host, redis, upstream] => return serve(host, redis, upstream),
        ["--rounds", rounds, ref paths @ ..] => (rounds.parse().expect("a count of rounds"), paths),
        ref paths => (5, paths),
    };
    let pinned = Command::new("taskset").args(["-pc", "1", &std::process::id().to_string()]).output();
    assert!(pinned.unwrap().status.success(), "this needs CPUs 0 and 1");
    let redis = RedisServer::start();
    // The upstream makes no upstream requests. It runs on tokio so that it does not spin on the client's CPU.
    let upstream = Server::start("tokio", "1", redis.address, redis.address);
    let servers = HOSTS.map(|host| Server::start(host, "0", redis.address, upstream.address));

    println!(
        "| Path | Host | p50, µs | Ratio | CPU, µs | Switches | Requests/s | Ratio | CPU, µs | Switches |"
    );
    println!("|---|---|--:|--:|--:|--:|--:|--:|--:|--:|");
    for path in if paths.is_empty() { &PATHS } else { paths } {
        let measure = |server: &Server| {
            if let Some(path) = path.strip_prefix("h2:") {
                let load = |column: usize, connections, streams, time| {
                    server.measure(|| {
                        let values = run_h2load(server.address, path, connections, streams, time);
                        (values[column], values[2])
                    })
                };
                return [load(0, 1, 1, ROUND_TRIP_DURATION), load(1, 8, 8, Duration::from_secs(1))];
            }
            let one_at_a_time = server.measure(|| measure_round_trips(server.address, path));
            [one_at_a_time, server.measure(|| run_wrk(server.address, path))]
        };
        let rounds: Vec<_> = (0..rounds).map(|_| servers.each_ref().map(measure)).collect();
        for (host, name) in HOSTS.iter().enumerate() {
            print!("| `{path}` | {name} |");
            for (load, digits) in [(0, 1), (1, 0)] {
                let [value, cpu, switches] = [0, 1, 2]
                    .map(|column| median(rounds.iter().map(|round| round[host][load][column]).collect()));
                let ratio =
                    median(rounds.iter().map(|round| round[host][load][0] / round[0][load][0]).collect());
                print!(" {value:.digits$} | {ratio:.2}x | {cpu:.1} | {switches:.3} |");
            }
            println!();
        }
    }
}
