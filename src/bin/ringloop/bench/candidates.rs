//! The servers that a run compares, and the commands that start them.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use ringloop::{Backend, Wait, doctor};
use serde::Serialize;

use super::options::{Options, WorkloadKind};

#[derive(Clone, Serialize)]
pub struct Candidate {
    pub name: String,
    /// The `--exec` command, or `None` for the built-in server.
    pub command: Option<String>,
    /// The value of `RINGLOOP_BACKEND`.
    #[serde(skip)]
    pub backend: Option<Backend>,
}

pub struct Candidates {
    pub all: Vec<Candidate>,
    /// Why io_uring is unavailable, if only epoll is measured.
    pub fallback_reason: Option<String>,
    pub wait: Wait,
    current_exe: PathBuf,
}

impl Candidates {
    pub fn new(options: &Options) -> Result<Self> {
        let servers = parse_servers(&options.exec)?;
        let has_names = servers[0].0.is_some();
        let (backends, fallback_reason) = match options.backends.as_slice() {
            [] if has_names => (vec![None], None),
            requested => choose_backends(requested)
                .map(|(all, reason)| (all.into_iter().map(Some).collect(), reason))?,
        };
        let mut all = Vec::new();
        for (name, command) in &servers {
            for &backend in &backends {
                let name_parts =
                    name.clone().into_iter().chain(backend.map(|backend: Backend| backend.to_string()));
                let name = name_parts.collect::<Vec<_>>().join(" on ");
                all.push(Candidate { name, command: command.map(str::to_owned), backend });
            }
        }
        let current_exe = std::env::current_exe().context("cannot get the path of the current executable")?;
        Ok(Self { all, fallback_reason, wait: options.wait_policy()?, current_exe })
    }

    pub fn build_command(
        &self,
        candidate: &Candidate,
        kind: WorkloadKind,
        options: &Options,
        address: SocketAddr,
    ) -> Command {
        let backend = candidate.backend.map(|backend| backend.to_string());
        let wait = self.wait.to_string();
        let mut command;
        if let Some(template) = &candidate.command {
            let script = template
                .replace("{addr}", &address.to_string())
                .replace("{port}", &address.port().to_string());
            command = Command::new("/bin/sh");
            command.args(["-c", &script]);
        } else {
            command = Command::new(&self.current_exe);
            command
                .args(["serve", &address.to_string()])
                .args(&backend)
                .args([&wait, &options.loops.to_string()]);
            command
                .args(options.tls.then_some("--tls"))
                .args((kind == WorkloadKind::FanOut).then_some("--fan-out"));
        }
        command.envs(backend.map(|backend| ("RINGLOOP_BACKEND", backend))).env("RINGLOOP_WAIT", wait);
        command
    }
}

/// Returns each server's name and command. A single server needs no name, and the built-in one has neither.
fn parse_servers(execs: &[String]) -> Result<Vec<(Option<String>, Option<&str>)>> {
    let mut servers = Vec::new();
    for (position, exec) in (1..).zip(execs) {
        let (name, command) = match split_name(exec) {
            // An upper-case name is a shell variable assignment, as in `PORT={port} ./server`.
            Some((name, _)) if execs.len() == 1 && !name.contains(char::is_lowercase) => {
                (None, exec.as_str())
            }
            Some((name, command)) => (Some(name.to_owned()), command),
            None => ((execs.len() > 1).then(|| format!("server {position}")), exec.as_str()),
        };
        let display_name = name.as_deref().unwrap_or("--exec");
        ensure!(
            command.contains("{addr}") || command.contains("{port}"),
            "{display_name}: the command needs {{addr}} or {{port}} where it takes its address"
        );
        let is_duplicate = servers.iter().any(|(other_name, _)| *other_name == name);
        ensure!(!is_duplicate, "two servers are named {display_name}; write each as --exec NAME='COMMAND'");
        servers.push((name, Some(command)));
    }
    Ok(if servers.is_empty() { vec![(None, None)] } else { servers })
}

fn split_name(exec: &str) -> Option<(&str, &str)> {
    let is_name_char = |c: char| c.is_alphanumeric() || "-_.+".contains(c);
    exec.trim_start().split_once('=').filter(|(name, _)| !name.is_empty() && name.chars().all(is_name_char))
}

/// Returns the backends to measure, and the reason if io_uring is unavailable.
fn choose_backends(requested: &[Backend]) -> Result<(Vec<Backend>, Option<String>)> {
    ensure!(
        requested.len() <= 2 && !requested.contains(&Backend::Auto),
        "--backends takes one or two of io_uring and epoll"
    );
    if !requested.is_empty() && !requested.contains(&Backend::IoUring) {
        return Ok((requested.to_vec(), None));
    }
    match (requested, doctor::Report::gather()?.fallback_reason) {
        ([], None) => Ok((vec![Backend::IoUring, Backend::Epoll], None)),
        ([], reason) => Ok((vec![Backend::Epoll], reason)),
        (_, None) => Ok((requested.to_vec(), None)),
        (_, Some(reason)) => bail!(reason),
    }
}
