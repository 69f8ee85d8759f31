//! Netty's unintended behaviours, each played as a scenario with the trace that it should have had.

use super::player;
use crate::support::on_both_backends;
use ringloop::Backend;

/// `;` stands for a line end.
#[track_caller]
fn play(backend: Backend, scenario: &str) {
    player::check(&scenario.replace(';', "\n"), backend).unwrap_or_else(|fault| panic!("{fault}"));
}

on_both_backends!(
    fn a_hook_runs_although_every_pass_finds_a_task(backend: Backend) {
        play(
            backend,
            "
            main; exec boot; join; state
            task boot; hook h; shutdown 0 0; tail t
            task t; below 5 exec a
            task a; tail t
            expect boot t a t h a rejected:t state=terminated",
        );
    }

    fn an_idle_loop_gets_its_whole_quiet_period(backend: Backend) {
        play(
            backend,
            "
            main; exec boot; wait boot; block 100; mark; shutdown 60 5000; join; elapsed 60
            expect boot elapsed>=60",
        );
    }

    fn a_cancel_from_outside_needs_no_slot(backend: Backend) {
        play(
            backend,
            "
            capacity 16
            main; exec boot; wait ready; cancel t; status t; signal go; times 16 wait w
            task boot; schedule t 60000; times 16 exec w; signal ready; wait go
            expect boot cancel:t=true status:t=cancelled w*16",
        );
    }

    fn a_due_timer_from_outside_waits_for_earlier_deadlines(backend: Backend) {
        play(
            backend,
            "
            main; exec boot; wait ready; schedule later 0; exec a; signal go; wait later
            task boot; schedule earlier 0; block 5; signal ready; wait go
            expect boot a earlier later",
        );
    }

    fn a_repeating_timer_that_halts_the_loop_is_cancelled(backend: Backend) {
        play(
            backend,
            "
            main; exec boot; join; status p
            task boot; rate p 0 5
            task p; halt
            expect boot p status:p=cancelled",
        );
    }

    fn a_tail_task_starts_the_thread(backend: Backend) {
        play(backend, "main; tail t; wait t; state; expect t state=started");
    }

    fn the_timeout_ends_a_shutdown_in_which_every_pass_finds_a_task(backend: Backend) {
        play(
            backend,
            "
            main; exec boot; join; state
            task boot; shutdown 10 10; tail t
            task t; below 11 exec a
            task a; block 20; tail t
            expect boot t a t a rejected:t state=terminated",
        );
    }

    fn a_timer_set_by_the_last_task_is_cancelled(backend: Backend) {
        play(
            backend,
            "
            main; exec boot; join; status t
            task boot; shutdown 0 0; tail again
            task again; exec a
            task a; on 1 tail again; on 2 state; on 2 schedule t 0
            expect boot again a again a state=shutdown status:t=cancelled",
        );
    }

    fn a_shutdown_request_takes_no_slot(backend: Backend) {
        play(
            backend,
            "
            capacity 2
            main; exec boot; join
            task boot; shutdown 0 5000; times 2 exec w; exec x
            expect boot rejected:x w*2",
        );
    }
);
