//! The command line of `ringloop bench`.

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bstr::ByteVec;
use clap::{Args, ValueEnum};
use ringloop::{Backend, Wait};
use ringloop_load::cpus::{self, CpuPlacement};
use ringloop_load::units::parse_duration;

const MAX_SIZE: u64 = 256 << 20;
const MAX_COUNT: u64 = 100_000_000;

const DEFAULT_ROUNDS: u8 = 10;
const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(55);

const LOAD: &str = "Load";
const SERVER: &str = "Server";
const CUSTOM_SERVER: &str = "Your own server";
const OUTPUT: &str = "Output";

/// Aliases, so that clap parses each as one value and not as a repeated option.
type Bytes = Vec<u8>;
type CpuList = Vec<usize>;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum WorkloadKind {
    /// One request at a time on one connection
    #[value(alias = "roundtrip", alias = "round_trip")]
    RoundTrip,
    /// A fixed rate, with latency measured from each request's due time
    Paced,
    /// Many connections in a closed loop
    Saturated,
    /// Several requests in flight on each connection
    Pipelined,
    /// Large messages on a few connections
    Bulk,
    /// One small request every 500 µs during bulk load; reports its latency and the bulk rate
    Quiet,
    /// One connection publishes and all the others receive; each delivery is timed
    #[value(alias = "fanout", alias = "fan_out")]
    FanOut,
    /// Connect, one request, close
    Churn,
    /// Many connections that stay idle after one request
    Idle,
}

#[derive(Args)]
pub struct Options {
    /// Workloads to run, separated by commas [default: all]
    #[arg(long, short, alias = "workloads", value_delimiter = ',', ignore_case = true)]
    #[arg(help_heading = LOAD)]
    pub workload: Vec<WorkloadKind>,

    /// Connections, such as 64 or 10k; applies to bulk, quiet and churn only if --workload names them
    /// [default: depends on the workload]
    #[arg(long, short, value_name = "COUNT", value_parser = parse_count, help_heading = LOAD)]
    pub connections: Option<usize>,

    /// Bytes in each request, such as 64, 16k or 1MiB [default: depends on the workload]
    #[arg(long, short, value_parser = parse_size, conflicts_with_all = ["request", "http"])]
    #[arg(help_heading = LOAD)]
    pub size: Option<usize>,

    /// Requests in flight on each connection [default: 16 when pipelined, otherwise 1]
    #[arg(long, value_name = "COUNT", help_heading = LOAD)]
    pub depth: Option<NonZeroU16>,

    /// Requests per second of the paced workload, such as 500 or 30k [default: 10k]
    #[arg(long, short, value_parser = parse_rate, help_heading = LOAD)]
    pub rate: Option<usize>,

    /// Measured time in each round
    #[arg(long, short, value_name = "TIME", default_value = "100ms", value_parser = parse_duration)]
    #[arg(help_heading = LOAD)]
    pub duration: Duration,

    /// Rounds for each workload and server [default: 10]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u8).range(1..=100))]
    #[arg(help_heading = LOAD)]
    rounds: Option<u8>,

    /// Inconclusive workloads get extra rounds until the run has taken this long [default: 55s, or no extra
    /// rounds if --rounds is given]
    #[arg(long, value_name = "TIME", value_parser = parse_duration, help_heading = LOAD)]
    time_limit: Option<Duration>,

    /// Use TLS, with a full handshake for each connection. The certificate is not verified
    #[arg(long, help_heading = LOAD)]
    pub tls: bool,

    /// One backend to measure, or two to compare; epoll,epoll measures the noise [default: io_uring,epoll,
    /// unless the servers have names]
    #[arg(long, short, alias = "backend", value_name = "LIST", value_delimiter = ',')]
    #[arg(help_heading = SERVER)]
    pub backends: Vec<Backend>,

    /// Event loops in the server, and CPUs reserved for it
    #[arg(long, value_name = "COUNT", default_value = "1", help_heading = SERVER)]
    pub loops: NonZeroU16,

    /// How the loops wait: adaptive, sleep or spin [default: RINGLOOP_WAIT, or adaptive]
    #[arg(long, value_name = "POLICY", help_heading = SERVER)]
    pub wait: Option<Wait>,

    /// CPUs for the server, such as 0 or 0-3,8 [default: the first, one for each loop]
    #[arg(long, value_name = "CPUS", value_parser = parse_cpus, help_heading = SERVER)]
    pub server_cpus: Option<CpuList>,

    /// CPUs for the load generator [default: the last that the server does not use]
    #[arg(long, value_name = "CPUS", value_parser = parse_cpus, help_heading = SERVER)]
    pub client_cpus: Option<CpuList>,

    /// Do not pin the server and the load generator to CPUs
    #[arg(long, conflicts_with_all = ["server_cpus", "client_cpus"], help_heading = SERVER)]
    pub no_pin: bool,

    /// Timeout for server startup and for each reply
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_duration)]
    #[arg(help_heading = SERVER)]
    pub timeout: Duration,

    /// A shell command that serves on {addr}, or on {port} of 127.0.0.1. Repeat it to compare servers
    /// under their names. One without a name is run with each RINGLOOP_BACKEND
    #[arg(long, value_name = "[NAME=]COMMAND", help_heading = CUSTOM_SERVER)]
    pub exec: Vec<String>,

    /// GET this path over HTTP/1.1. Each response must have a 2xx status
    #[arg(long, value_name = "PATH", value_parser = parse_path, requires = "exec")]
    #[arg(conflicts_with_all = ["request", "reply_end", "subscribe"], help_heading = CUSTOM_SERVER)]
    pub http: Option<String>,

    /// Each connection first sends this, and waits for a reply; {n} is its number, in eight digits
    #[arg(long, value_name = "TEXT", value_parser = parse_bytes, requires = "exec")]
    #[arg(allow_hyphen_values = true, help_heading = CUSTOM_SERVER)]
    pub hello: Option<Bytes>,

    /// The reply to --hello ends with this [default: --reply-delimiter, or the end of the first read]
    #[arg(long, value_name = "TEXT", value_parser = parse_bytes, requires = "hello")]
    #[arg(allow_hyphen_values = true, help_heading = CUSTOM_SERVER)]
    pub hello_reply: Option<Bytes>,

    /// In fan-out, each subscriber then sends this, and waits for a reply. --request is what is
    /// published, and the --reply options describe a delivery
    #[arg(long, value_name = "TEXT", value_parser = parse_bytes, requires = "exec")]
    #[arg(allow_hyphen_values = true, help_heading = CUSTOM_SERVER)]
    pub subscribe: Option<Bytes>,

    /// The request to send; \r, \n, \t, \0 and \xNN are escapes [default: random bytes, to be echoed]
    #[arg(long, value_name = "TEXT", value_parser = parse_bytes, allow_hyphen_values = true)]
    #[arg(help_heading = CUSTOM_SERVER)]
    pub request: Option<Bytes>,

    /// Each reply is this many bytes
    #[arg(long, value_name = "SIZE", value_parser = parse_size, group = "reply_end")]
    #[arg(requires = "exec", help_heading = CUSTOM_SERVER)]
    pub reply_length: Option<usize>,

    /// Each reply ends with this
    #[arg(long, value_name = "TEXT", value_parser = parse_bytes, group = "reply_end")]
    #[arg(requires = "exec", allow_hyphen_values = true, help_heading = CUSTOM_SERVER)]
    pub reply_delimiter: Option<Bytes>,

    /// Each reply must start with this, so that errors are not counted as replies
    #[arg(long, value_name = "TEXT", value_parser = parse_bytes, requires = "reply_end")]
    #[arg(allow_hyphen_values = true, help_heading = CUSTOM_SERVER)]
    pub reply_prefix: Option<Bytes>,

    /// Print the report as JSON
    #[arg(long, help_heading = OUTPUT)]
    pub json: bool,

    /// Also draw the latency percentiles
    #[arg(long, value_name = "FILE", help_heading = OUTPUT)]
    pub svg: Option<PathBuf>,
}

impl Options {
    /// The minimum number of rounds per workload.
    pub fn initial_rounds(&self) -> usize {
        self.rounds.unwrap_or(DEFAULT_ROUNDS).into()
    }

    pub fn time_limit(&self) -> Option<Duration> {
        self.time_limit.or(self.rounds.is_none().then_some(DEFAULT_TIME_LIMIT))
    }

    pub fn wait_policy(&self) -> Result<Wait> {
        match (self.wait, std::env::var("RINGLOOP_WAIT")) {
            (Some(wait), _) => Ok(wait),
            (None, Ok(text)) if !text.is_empty() => text.parse().context("RINGLOOP_WAIT"),
            (None, _) => Ok(Wait::Adaptive),
        }
    }

    pub fn placement(&self) -> Result<CpuPlacement> {
        let allowed = cpus::get_allowed_cpus()?;
        let loops = usize::from(self.loops.get());
        let remaining_cpus = |used: &[usize]| {
            let free: Vec<_> = allowed.iter().copied().filter(|cpu| !used.contains(cpu)).collect();
            if free.is_empty() { allowed.clone() } else { free }
        };
        Ok(match (self.server_cpus.clone(), self.client_cpus.clone()) {
            (None, None) if self.no_pin => CpuPlacement::shared(allowed),
            (None, None) => CpuPlacement::disjoint(loops)?,
            (Some(server), Some(generator)) => CpuPlacement { server, generator },
            (Some(server), None) => CpuPlacement {
                generator: remaining_cpus(&server).into_iter().rev().take(1).collect(),
                server,
            },
            (None, Some(generator)) => CpuPlacement {
                server: remaining_cpus(&generator).into_iter().take(loops).collect(),
                generator,
            },
        })
    }
}

/// Parses a number with an optional unit suffix and thousands separators.
fn parse_quantity(text: &str, units: parse_size::Config, max: u64, examples: &str) -> Result<usize> {
    let is_grouped = |group: &str| group.bytes().take_while(u8::is_ascii_digit).count() == 3;
    ensure!(text.split(',').skip(1).all(is_grouped), "expected {examples}");
    let value = units.parse_size(text.trim().replace(',', "")).ok();
    let value = value.with_context(|| format!("expected {examples}"))?;
    ensure!((1..=max).contains(&value), "must be between 1 and {max}");
    Ok(value as usize)
}

fn parse_size(text: &str) -> Result<usize> {
    let units = parse_size::Config::new().with_binary();
    parse_quantity(text, units, MAX_SIZE, "a size such as 64, 16k or 1MiB")
}

fn parse_count(text: &str) -> Result<usize> {
    let units = parse_size::Config::new().with_byte_suffix(parse_size::ByteSuffix::Deny);
    parse_quantity(text, units, MAX_COUNT, "a number such as 500 or 30k")
}

fn parse_rate(text: &str) -> Result<usize> {
    parse_count(text.trim().trim_end_matches("/s"))
}

fn parse_bytes(text: &str) -> Result<Bytes> {
    ensure!(!text.is_empty(), "must not be empty");
    Ok(Vec::unescape_bytes(text))
}

/// Also accepts a full URL, or a path without the leading slash.
fn parse_path(text: &str) -> Result<String> {
    let text = text.trim();
    let slash = if text.starts_with('/') || text.contains("://") { "" } else { "/" };
    let uri: http::Uri = format!("{slash}{text}").parse().context("expected a path such as /users?id=7")?;
    Ok(uri.path_and_query().map_or("/".into(), ToString::to_string))
}

fn parse_cpus(text: &str) -> Result<CpuList> {
    let allowed = cpus::get_allowed_cpus()?;
    let mut chosen = Vec::new();
    for part in text.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let range = match (first.trim().parse(), last.trim().parse()) {
            (Ok(first), Ok(last)) if first <= last => first..=last,
            _ => bail!("expected CPUs such as 0 or 0-3,8"),
        };
        for cpu in range {
            ensure!(allowed.contains(&cpu), "CPU {cpu} is not in the affinity mask {allowed:?}");
            chosen.push(cpu);
        }
    }
    Ok(chosen)
}
