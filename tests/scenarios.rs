//! Replays traces that were recorded on Netty's `NioEventLoop`. `SCENARIOS` overrides their directory.

mod netty;
mod support;

use std::path::{Path, PathBuf};
use std::{env, fs};

use netty::player;
use ringloop::Backend;
use support::on_both_backends;

/// Returns the number of scenarios if all passed, or else the error of each that failed.
fn replay_directory(directory: &Path, backend: Backend) -> Result<usize, String> {
    let entries =
        fs::read_dir(directory).map_err(|error| format!("cannot read {}: {error}", directory.display()))?;
    let mut files: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    files.retain(|file| file.extension().is_some_and(|extension| extension == "txt"));
    files.sort();
    let failures = files.iter().filter_map(|file| {
        let text = fs::read_to_string(file).map_err(|error| error.to_string());
        let failure = text.and_then(|text| player::check(&text, backend)).err()?;
        Some(format!("{}: {failure}\n", file.display()))
    });
    match (failures.collect::<Vec<_>>(), files.len()) {
        (_, 0) => Err(format!("there is no scenario (*.txt) in {}", directory.display())),
        (failures, count) if failures.is_empty() => Ok(count),
        (failures, count) => {
            Err(format!("{} of {count} scenarios failed\n{}", failures.len(), failures.concat()))
        }
    }
}

on_both_backends!(
    fn every_scenario_matches_nettys_trace(backend: Backend) {
        let override_directory = env::var_os("SCENARIOS").filter(|directory| !directory.is_empty());
        let default_directory = || Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/scenarios");
        match replay_directory(&override_directory.map_or_else(default_directory, PathBuf::from), backend) {
            Ok(count) => println!("{count} scenarios passed on {backend}"),
            Err(failures) => panic!("{failures}"),
        }
    }
);

/// Writes `texts` to a temporary directory and replays it.
fn replay_texts(texts: &[&str]) -> Result<usize, String> {
    let directory = tempfile::tempdir().unwrap();
    for (index, text) in texts.iter().enumerate() {
        fs::write(directory.path().join(format!("{index}.txt")), text).unwrap();
    }
    replay_directory(directory.path(), Backend::Epoll)
}

#[track_caller]
fn assert_fails(texts: &[&str], cause: &str) {
    let failures = replay_texts(texts).unwrap_err();
    assert!(failures.contains(cause), "{failures}");
}

#[test]
fn comments_tabs_and_crlf_are_parsed() {
    assert_eq!(replay_texts(&["main # here\r\n\ttimes 2 log a\r\n\r\nexpect a*2\r\n"]), Ok(1));
}

#[test]
fn a_wrong_trace_fails_and_names_its_file() {
    assert_fails(&["main\nlog a\nexpect a", "main\nlog a\nexpect b"], "1.txt: wrong trace");
    assert_fails(&["main\ntimes 3 log a\nexpect a*2"], "got:      a*3");
    assert_fails(&["main\nlog a"], "wrong trace");
}

#[test]
fn an_unknown_step_fails_even_if_it_is_never_reached() {
    assert_fails(&["main\ntask unused\non 2 juggle a"], "line 3: unknown step `juggle`");
    assert_fails(&["main\njuggle"], "line 2: unknown step `juggle`");
}

#[test]
fn a_malformed_scenario_fails() {
    assert_fails(&["main\nschedule a soon"], "`soon` is not a usable number");
    assert_fails(&["exec a\nmain"], "outside any body");
    assert_fails(&[""], "no `main`");
    assert_fails(&["main\ncancel a"], "`a` has no handle");
    assert_fails(&["ratio 0\nmain"], "ratio 0");
}

#[test]
fn an_empty_or_missing_directory_fails() {
    assert_fails(&[], "there is no scenario");
    assert!(
        replay_directory(Path::new("no/such/directory"), Backend::Epoll).unwrap_err().contains("cannot read")
    );
}

#[test]
fn only_a_scenario_with_a_margin_is_retried() {
    assert_fails(&["main\nexpect a"], "after 1 attempt");
    assert_fails(&["margin 10\nmain\nexpect a"], "after 5 attempt");
}
