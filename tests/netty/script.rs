//! Reads a scenario file. `docs/scenarios.md` describes the format.

use std::collections::HashMap;
use std::str::FromStr;

/// Signed, as in Netty's interface.
pub type Millis = i64;

#[derive(Clone, Copy)]
pub enum Due {
    After(Millis),
    /// Counted from the first use of such a deadline.
    At(Millis),
}

#[derive(Clone, Copy)]
pub enum Repeats {
    Never,
    AtRate(Millis),
    WithDelay(Millis),
}

/// What can be done with a named task.
#[derive(Clone, Copy)]
pub enum Action {
    Exec,
    Lazy,
    Tail,
    Submit,
    Schedule(Due, Repeats),
    Cancel,
    Status,
    Io,
    Hook,
    Unhook,
}

pub enum Step {
    Task(String, Action),
    Shutdown { quiet: Millis, timeout: Millis },
    Halt,
    Join,
    Feed(u64),
    Panic,
    Block(u64),
    Signal(String),
    Wait(String),
    Log(String),
    State,
    Where,
    Mark,
    Elapsed(u64),
    Times(u64, Box<Step>),
    On(u64, Box<Step>),
    Below(u64, Box<Step>),
}

#[derive(Default)]
pub struct Script {
    pub ratio: Option<u32>,
    pub capacity: Option<usize>,
    /// Whether a stall of the machine could change the trace.
    pub has_margin: bool,
    pub bodies: HashMap<String, Vec<Step>>,
    pub expected: Vec<String>,
}

pub const MAIN: &str = "main";

fn number<N: FromStr>(word: &str) -> Result<N, String> {
    word.parse().map_err(|_| format!("`{word}` is not a usable number"))
}

fn due(word: &str) -> Result<Due, String> {
    word.strip_prefix('@').map_or_else(|| number(word).map(Due::After), |offset| number(offset).map(Due::At))
}

fn action(verb: &str, arguments: &[&str]) -> Result<Action, String> {
    Ok(match (verb, arguments) {
        ("exec", []) => Action::Exec,
        ("lazy", []) => Action::Lazy,
        ("tail", []) => Action::Tail,
        ("submit", []) => Action::Submit,
        ("schedule", [when]) => Action::Schedule(due(when)?, Repeats::Never),
        ("rate", [when, period]) => Action::Schedule(due(when)?, Repeats::AtRate(number(period)?)),
        ("delay", [when, period]) => Action::Schedule(due(when)?, Repeats::WithDelay(number(period)?)),
        ("cancel", []) => Action::Cancel,
        ("status", []) => Action::Status,
        ("io", []) => Action::Io,
        ("hook", []) => Action::Hook,
        ("unhook", []) => Action::Unhook,
        _ => return Err(format!("unknown step `{verb}`, or wrong arguments for it")),
    })
}

fn step(words: &[&str]) -> Result<Step, String> {
    Ok(match *words {
        ["shutdown", quiet, timeout] => Step::Shutdown { quiet: number(quiet)?, timeout: number(timeout)? },
        ["halt"] => Step::Halt,
        ["join"] => Step::Join,
        ["feed", period] => Step::Feed(number(period)?),
        ["panic"] => Step::Panic,
        ["block", time] => Step::Block(number(time)?),
        ["signal", name] => Step::Signal(name.into()),
        ["wait", name] => Step::Wait(name.into()),
        ["log", word] => Step::Log(word.into()),
        ["state"] => Step::State,
        ["where"] => Step::Where,
        ["mark"] => Step::Mark,
        ["elapsed", time] => Step::Elapsed(number(time)?),
        ["times", count, ref rest @ ..] => Step::Times(number(count)?, step(rest)?.into()),
        ["on", run, ref rest @ ..] => Step::On(number(run)?, step(rest)?.into()),
        ["below", run, ref rest @ ..] => Step::Below(number(run)?, step(rest)?.into()),
        [verb, task, ref rest @ ..] => Step::Task(task.into(), action(verb, rest)?),
        _ => return Err(format!("unknown step `{}`", words.join(" "))),
    })
}

impl Script {
    /// `body` names the body that steps are added to.
    fn read_line(&mut self, words: &[&str], body: &mut Option<String>) -> Result<(), String> {
        match *words {
            [] => {}
            ["ratio", ratio] => self.ratio = Some(number(ratio)?),
            ["capacity", capacity] => self.capacity = Some(number(capacity)?),
            ["margin", stall] => self.has_margin = number::<u64>(stall).map(|_| true)?,
            ["expect", ref events @ ..] => self.expected.extend(events.iter().map(|&event| event.into())),
            [name @ MAIN] | ["task", name] => {
                _ = self.bodies.insert(body.insert(name.into()).clone(), vec![])
            }
            _ => {
                let steps = body.as_ref().and_then(|name| self.bodies.get_mut(name));
                steps.ok_or("a step outside any body")?.push(step(words)?);
            }
        }
        Ok(())
    }
}

impl FromStr for Script {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mut script, mut body) = (Self::default(), None);
        for (index, line) in text.lines().enumerate() {
            let words: Vec<_> = line.split('#').take(1).flat_map(str::split_whitespace).collect();
            script.read_line(&words, &mut body).map_err(|fault| format!("line {}: {fault}", index + 1))?;
        }
        if script.bodies.contains_key(MAIN) { Ok(script) } else { Err("there is no `main`".into()) }
    }
}
