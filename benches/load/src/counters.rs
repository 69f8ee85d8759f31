//! Counters that only the server process can measure, such as its system calls.
//!
//! The harness writes a line to the server's stdin, and the server prints one line of `name=value` pairs.

use std::collections::BTreeMap;
use std::io::{self, BufRead, Write};

use anyhow::{Context, Result};

pub const SYSTEM_CALLS: &str = "system_calls";

pub type Counters = BTreeMap<String, u64>;

/// The server side: replies to each query until EOF on stdin.
pub fn serve_queries(read: impl Fn() -> Vec<(&'static str, u64)>) -> Result<()> {
    for query in io::stdin().lines() {
        query?;
        let mut output = io::stdout().lock();
        for (name, value) in read() {
            write!(output, "{name}={value} ")?;
        }
        writeln!(output)?;
    }
    Ok(())
}

/// The harness side: sends one query and parses the reply.
pub fn query_counters(mut input: impl Write, mut output: impl BufRead) -> Result<Counters> {
    let mut line = String::new();
    writeln!(input)?;
    output.read_line(&mut line)?;
    let parse = |pair: &str| {
        let (name, value) = pair.split_once('=')?;
        Some((name.to_owned(), value.parse().ok()?))
    };
    let counters: Option<Counters> = line.split_whitespace().map(parse).collect();
    counters.with_context(|| format!("the server's counters are malformed: {line:?}"))
}
