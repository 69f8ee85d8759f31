//! Child processes for tests that change or measure the whole process.
//!
//! The child is the test binary, run again for the current test alone. It repeats the test up to the
//! call that started it, so that call should come first.

use std::io::{BufRead, BufReader};
use std::process::{self, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::{env, thread};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use super::{TEST_TIMEOUT, skip_even_in_ci, wait_until};

/// How many test processes are above this one.
const DEPTH: &str = "RINGLOOP_TEST_DEPTH";
/// Proves that the child found its test, since a name that matches none also exits with 0.
const FINISHED: &str = "the child finished";

/// Runs `test` in a process of its own, and fails if that does.
pub fn run_in_child(test: impl FnOnce()) {
    Child::spawn_closure(test).finish();
}

/// Like [`run_in_child`], with a network that has only loopback, an empty /etc, and the right to change
/// both. Where user namespaces are refused, it announces a skip.
pub fn run_in_private_network(test: impl FnOnce()) {
    const SETUP: &str =
        r#"export PATH="$PATH:/sbin:/usr/sbin"; ip link set lo up && mount -t tmpfs tmpfs /etc && exec "$@""#;
    let unshare = || {
        let mut command = Command::new("unshare");
        command.args(["-r", "-n", "-m", "sh", "-c", SETUP, "sh"]);
        command
    };
    let depth = run_if_in_child(test);
    match unshare().arg("true").output() {
        Ok(output) if output.status.success() => {
            Child::spawn_current_test(unshare().arg(env::current_exe().unwrap()), depth).finish()
        }
        refusal => skip_even_in_ci(format_args!("there is no private network: {refusal:?}")),
    }
}

/// In the child that was started for this call, runs `body` and exits. Otherwise returns the depth.
fn run_if_in_child(body: impl FnOnce()) -> usize {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let depth = env::var(DEPTH).map_or(0, |depth| depth.parse().unwrap());
    if CALLS.fetch_add(1, Ordering::Relaxed) < depth {
        body();
        println!("{FINISHED}");
        process::exit(0);
    }
    depth
}

/// A shell's background job ignores SIGINT, and so would every server that its tests start.
#[expect(unsafe_code, reason = "std has no safe way to set a signal's action")]
pub fn restore_sigint() {
    // Only tests that run in a child have handlers of their own.
    if env::var_os(DEPTH).is_none() {
        // SAFETY: the default action runs no code of ours.
        unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
    }
}

/// A process that is killed if the test ends before it.
pub struct Child {
    process: process::Child,
    lines: Receiver<String>,
}

impl Child {
    /// Starts a process that runs `body` and exits.
    pub fn spawn_closure(body: impl FnOnce()) -> Self {
        let depth = run_if_in_child(body);
        Self::spawn_current_test(&mut Command::new(env::current_exe().unwrap()), depth)
    }

    fn spawn_current_test(test_binary: &mut Command, depth: usize) -> Self {
        let test = thread::current().name().expect("the harness names a test's thread").to_owned();
        Self::spawn(
            test_binary
                .args([&test, "--exact", "--include-ignored", "--nocapture", "--quiet"])
                .env(DEPTH, (depth + 1).to_string()),
        )
    }

    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_with_input(command, Stdio::null())
    }

    pub fn spawn_with_input(command: &mut Command, input: impl Into<Stdio>) -> Self {
        restore_sigint();
        let mut process = command.stdin(input).stdout(Stdio::piped()).spawn().unwrap();
        let (output, (sender, lines)) = (BufReader::new(process.stdout.take().unwrap()), mpsc::channel());
        thread::spawn(move || output.lines().map_while(Result::ok).for_each(|line| _ = sender.send(line)));
        Self { process, lines }
    }

    /// Waits for a line of output that starts with `prefix`, and returns the rest of it.
    #[track_caller]
    pub fn wait_for_line(&self, prefix: &str) -> String {
        loop {
            let Ok(line) = self.lines.recv_timeout(TEST_TIMEOUT) else {
                panic!("the child never printed {prefix:?}")
            };
            if let Some(rest) = line.strip_prefix(prefix) {
                return rest.to_owned();
            }
        }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.process)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    /// Returns once every thread of the process has stopped.
    pub fn stop(&self) {
        self.signal(Signal::STOP);
        rustix::io::retry_on_intr(|| waitid(WaitId::Pid(self.pid()), WaitIdOptions::STOPPED)).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.process.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn exit_status(&mut self) -> ExitStatus {
        wait_until("the child exits", || !self.is_running());
        self.process.wait().unwrap()
    }

    /// Waits for the body given to [`Self::spawn_closure`] to return.
    #[track_caller]
    pub fn finish(mut self) {
        // Longer than the child's own timeout, so that its message comes first.
        let mut lines = std::iter::from_fn(|| self.lines.recv_timeout(3 * TEST_TIMEOUT).ok());
        let finished = lines.any(|line| line == FINISHED);
        let status = self.exit_status();
        assert!(finished && status.success(), "the child failed, and says why above ({status})");
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
