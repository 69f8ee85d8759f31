//! Closures stored without individual allocations: a contiguous queue of them, and an inline `FnOnce`.
//!
//! 1. From `head` on, `words` is a sequence of complete entries: a `&'static TaskHeader`, then the closure that
//!    the header describes, padded to whole words.
//! 2. `head` advances past an entry before its closure is run or dropped, so that happens exactly once.
//! 3. A closure is moved out of the buffer before it runs, so it may push to the same buffer.
#![allow(unsafe_code)]

use std::any::type_name;
use std::cell::RefMut;
use std::marker::PhantomData;
use std::mem::{self, ManuallyDrop, MaybeUninit};

use crate::counters::Label;
use crate::trim::Peak;

type Word = MaybeUninit<usize>;

/// A larger closure is boxed, since it would cost more to move than to allocate.
const INLINE_BYTES: usize = 256;

/// How far ahead a producer thread prefetches cache lines for writing.
#[cfg(target_arch = "x86_64")]
const PREFETCH_WORDS: usize = 64;

pub(super) struct TaskHeader {
    pub label: Label,
    /// Whether the task counts against the queue's bound.
    pub holds_slot: bool,
    words: usize,
    run: unsafe fn(RefMut<'_, TaskBuffer>),
    drop: unsafe fn(*mut Word),
}

const fn entry_words<F>() -> usize {
    1 + size_of::<F>().div_ceil(size_of::<Word>())
}

/// Pops and calls the first closure. Its length is a constant here, so advancing `head` depends on no load.
///
/// # Safety
/// The first entry of `buffer` holds an `F`.
unsafe fn run_closure<F: FnOnce()>(mut buffer: RefMut<'_, TaskBuffer>) {
    // SAFETY: the entry holds an `F`, which this call owns once `head` is past it (2).
    let closure = unsafe { buffer.advance_head(entry_words::<F>()).cast::<F>().read() };
    drop(buffer);
    closure();
}

/// # Safety
/// `closure` points to an `F` that nothing else will use.
unsafe fn drop_closure<F>(closure: *mut Word) {
    // SAFETY: `closure` points to an `F` whose ownership the caller transfers.
    drop(unsafe { closure.cast::<F>().read() });
}

#[derive(Default)]
pub(super) struct TaskBuffer {
    words: Vec<Word>,
    head: usize,
    peak: Peak,
    not_send: PhantomData<*const ()>,
}

impl TaskBuffer {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.head == self.words.len()
    }

    #[inline]
    pub fn push<F: FnOnce() + 'static, const HOLDS_SLOT: bool>(&mut self, closure: F) {
        if size_of::<F>() <= INLINE_BYTES && align_of::<F>() <= align_of::<Word>() {
            self.push_inline::<F, HOLDS_SLOT>(closure);
        } else {
            self.push_inline::<Box<F>, HOLDS_SLOT>(Box::new(closure));
        }
    }

    #[inline]
    fn push_inline<F: FnOnce() + 'static, const HOLDS_SLOT: bool>(&mut self, closure: F) {
        assert!(align_of::<F>() <= align_of::<Word>());
        let header: &'static TaskHeader = &const {
            TaskHeader {
                label: type_name::<F>,
                holds_slot: HOLDS_SLOT,
                words: entry_words::<F>(),
                run: run_closure::<F>,
                drop: drop_closure::<F>,
            }
        };
        if self.words.capacity() - self.words.len() < header.words {
            self.reserve_words(header.words);
        }
        let end = self.words.len();
        let entry = self.words.as_mut_ptr().wrapping_add(end);
        // SAFETY: the spare capacity at `entry` holds `header.words`, of which the first is for this
        // reference.
        unsafe { entry.cast::<&'static TaskHeader>().write(header) };
        // SAFETY: the rest is large enough for an `F`, and aligned for it as asserted.
        unsafe { entry.wrapping_add(1).cast::<F>().write(closure) };
        // SAFETY: the length is within the capacity, and a `Word` needs no initialising.
        unsafe { self.words.set_len(end + header.words) };
    }

    /// Reserves `words`. Compacts only when `head` is at least half the length, so copying is amortised O(1).
    #[cold]
    fn reserve_words(&mut self, words: usize) {
        if self.head >= self.words.len() / 2 {
            self.words.drain(..mem::take(&mut self.head));
        }
        self.words.reserve(words.max(128));
    }

    /// Moves every task of `other` to the back. If this buffer is empty, the two swap allocations.
    pub fn append(&mut self, SendTaskBuffer(other): &mut SendTaskBuffer) {
        if other.is_empty() {
            return;
        }
        other.record_peak();
        if self.is_empty() {
            mem::swap(self, other);
        } else {
            self.reserve_words(other.words.len());
            self.words.extend_from_slice(&other.words[other.head..]);
        }
        other.words.clear();
        other.head = 0;
    }

    /// Calls `before` with the first task's header, and then runs the task with the borrow released.
    #[inline]
    pub fn run_first(this: RefMut<'_, Self>, before: impl FnOnce(&TaskHeader)) {
        let header = this.first_header();
        before(header);
        // SAFETY: the first entry holds the type that its header was made for (1).
        unsafe { (header.run)(this) };
    }

    /// Whether there is a first task, and it is an internal one.
    #[inline]
    pub fn starts_with_posted_task(&self) -> bool {
        !self.is_empty() && !self.first_header().holds_slot
    }

    #[inline]
    fn first_header(&self) -> &'static TaskHeader {
        let entry: *const Word = &self.words[self.head];
        // SAFETY: the index was in bounds, so an entry starts there (1).
        unsafe { entry.cast::<&'static TaskHeader>().read() }
    }

    /// Moves `head` past an entry of `words`, and returns a pointer to its closure.
    #[inline]
    fn advance_head(&mut self, words: usize) -> *mut Word {
        let closure = self.words.as_mut_ptr().wrapping_add(self.head + 1);
        self.head += words;
        closure
    }

    /// Called once per batch of tasks, so that `push` does not pay for it.
    #[inline]
    pub fn record_peak(&mut self) {
        self.peak.record(self.words.len() - self.head);
    }

    /// Returns the bytes freed.
    pub fn trim(&mut self) -> usize {
        let before = self.words.capacity();
        if self.peak.end_period(self.words.len() - self.head, before * size_of::<Word>()).is_some() {
            self.words.drain(..mem::take(&mut self.head));
            self.words.shrink_to(self.words.len() * 2);
        }
        (before - self.words.capacity()) * size_of::<Word>()
    }
}

impl Drop for TaskBuffer {
    fn drop(&mut self) {
        while !self.is_empty() {
            let header = self.first_header();
            let closure = self.advance_head(header.words);
            // SAFETY: `closure` is of the type that `header` was made for (1) and `head` is past it, so
            // nothing else uses it (2).
            unsafe { (header.drop)(closure) };
        }
    }
}

/// A buffer that holds only closures that are `Send`.
#[derive(Default)]
pub(super) struct SendTaskBuffer(TaskBuffer);

// SAFETY: `push` requires `F: Send`, and the only other operation that replaces the contents is
// `TaskBuffer::append`, which swaps in an empty buffer.
unsafe impl Send for SendTaskBuffer {}

impl SendTaskBuffer {
    #[inline]
    pub fn push<F: FnOnce() + Send + 'static, const HOLDS_SLOT: bool>(&mut self, closure: F) {
        self.0.push::<F, HOLDS_SLOT>(closure);
        // These cache lines were last used by the loop's core, and unlocking the inbox waits for every
        // pending store.
        #[cfg(target_arch = "x86_64")]
        {
            let ahead = self.0.words.as_ptr().wrapping_add(self.0.words.len() + PREFETCH_WORDS);
            // SAFETY: a prefetch is only a hint. It never faults, and changes no memory or register.
            unsafe {
                std::arch::asm!("prefetchw [{}]", in(reg) ahead, options(nostack, readonly, preserves_flags))
            };
        }
    }

    pub fn trim(&mut self) -> usize {
        self.0.trim()
    }
}

/// A `Box<dyn FnOnce(A) -> R>` that stores a closure of up to three words inline.
pub(super) struct InlineFn<A: 'static, R: 'static> {
    /// The vtable for the type of the closure in `words`.
    vtable: &'static InlineFnVtable<A, R>,
    words: [Word; 3],
    not_send: PhantomData<*const ()>,
}

struct InlineFnVtable<A, R> {
    call: unsafe fn(*mut Word, A) -> R,
    drop: unsafe fn(*mut Word),
}

/// # Safety
/// As for [`drop_closure`].
unsafe fn call_closure<A, R, F: FnOnce(A) -> R>(closure: *mut Word, argument: A) -> R {
    // SAFETY: `closure` points to an `F` whose ownership the caller transfers.
    let closure = unsafe { closure.cast::<F>().read() };
    closure(argument)
}

impl<A, R> InlineFn<A, R> {
    #[inline(always)]
    pub fn new<F: FnOnce(A) -> R + 'static>(closure: F) -> Self {
        if Self::fits::<F>() { Self::new_inline(closure) } else { Self::new_inline(Box::new(closure)) }
    }

    const fn fits<F>() -> bool {
        size_of::<F>() <= size_of::<[Word; 3]>() && align_of::<F>() <= align_of::<Word>()
    }

    #[inline(always)]
    fn new_inline<F: FnOnce(A) -> R + 'static>(closure: F) -> Self {
        assert!(Self::fits::<F>());
        let mut words = [Word::uninit(); 3];
        // SAFETY: `words` is large enough for an `F` and aligned for it, as asserted.
        unsafe { words.as_mut_ptr().cast::<F>().write(closure) };
        let vtable = &const { InlineFnVtable { call: call_closure::<A, R, F>, drop: drop_closure::<F> } };
        Self { vtable, words, not_send: PhantomData }
    }

    pub fn call(self, argument: A) -> R {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `words` holds the type that `vtable` was made for, and `this` is never dropped.
        unsafe { (this.vtable.call)(this.words.as_mut_ptr(), argument) }
    }
}

impl<A, R> Drop for InlineFn<A, R> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `words` holds the type that `vtable` was made for, and `call` has not taken it.
        unsafe { (self.vtable.drop)(self.words.as_mut_ptr()) };
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::rc::Rc;

    use super::*;

    fn run_all(buffer: &RefCell<TaskBuffer>) {
        while !buffer.borrow().is_empty() {
            TaskBuffer::run_first(buffer.borrow_mut(), |_| {});
        }
    }

    #[test]
    fn closures_of_any_size_and_alignment_run_in_order() {
        #[repr(align(64))]
        struct Aligned(u8);

        let buffer = RefCell::new(TaskBuffer::default());
        let seen = Rc::new(RefCell::new(Vec::new()));
        for round in 0..100u8 {
            let [a, b, c] = [(); 3].map(|()| seen.clone());
            let large = [round; 1000];
            let aligned = Aligned(round);
            let mut buffer = buffer.borrow_mut();
            buffer.push::<_, true>(|| {});
            buffer.push::<_, true>(move || a.borrow_mut().push(round));
            buffer.push::<_, true>(move || b.borrow_mut().push(large[999]));
            buffer.push::<_, true>(move || c.borrow_mut().push({ aligned }.0));
        }
        run_all(&buffer);
        assert_eq!(*seen.borrow(), (0..100).flat_map(|round| [round; 3]).collect::<Vec<u8>>());
    }

    #[test]
    fn a_running_closure_survives_the_growth_of_its_buffer() {
        let buffer = Rc::new(RefCell::new(TaskBuffer::default()));
        let buffer_clone = buffer.clone();
        let text = String::from("intact");
        buffer.borrow_mut().push::<_, true>(move || {
            (0..10_000).for_each(|number| {
                buffer_clone.borrow_mut().push::<_, true>(move || assert!(number < 10_000))
            });
            assert_eq!(text, "intact");
        });
        run_all(&buffer);
        assert_eq!(Rc::strong_count(&buffer), 1);
    }

    #[test]
    fn a_queue_that_is_never_empty_does_not_grow() {
        let buffer = RefCell::new(TaskBuffer::default());
        buffer.borrow_mut().push::<_, true>(|| {});
        for _ in 0..100_000 {
            buffer.borrow_mut().push::<_, true>(|| {});
            TaskBuffer::run_first(buffer.borrow_mut(), |_| {});
        }
        assert!(buffer.borrow().words.capacity() <= 256);
    }

    #[test]
    fn a_single_closure_of_any_size_is_called_or_dropped_once() {
        let owner = Rc::new(1u128);
        let closures = || {
            let [a, b, c] = [(); 3].map(|()| owner.clone());
            let large = [2; 100];
            let aligned = 3;
            [
                InlineFn::new(move |number: u128| number + *a),
                InlineFn::new(move |number| number + *b * { large }[99]),
                InlineFn::new(move |number| number + *c * aligned),
            ]
        };
        assert_eq!(closures().map(|closure| closure.call(10)), [11, 12, 13]);
        drop(closures());
        assert_eq!(Rc::strong_count(&owner), 1);
    }

    #[test]
    fn closures_that_never_ran_are_dropped_once() {
        let mut buffer = TaskBuffer::default();
        let owner = Rc::new(());
        for reference in [owner.clone(), owner.clone()] {
            buffer.push::<_, false>(move || drop(reference));
        }
        drop(buffer);
        assert_eq!(Rc::strong_count(&owner), 1);
    }
}
