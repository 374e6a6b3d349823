//! Loom's atomics cannot lie in a page, so each word of the page stands for one of them.

pub mod atomic {
    use std::cell::RefCell;

    pub use loom::sync::atomic::{Ordering, fence};

    const HALF_WORDS: usize = 512;
    /// The models use only the start of each half, and every atomic slows loom down.
    const USED_WORDS: usize = 9;

    thread_local! {
        /// All of a model's threads share this, as loom runs them on one.
        static PAGE: RefCell<[Vec<loom::sync::atomic::AtomicU32>; 2]> = RefCell::default();
    }

    /// Starts an execution.
    pub fn clear_page() {
        PAGE.set([(); 2].map(|()| (0..USED_WORDS).map(|_| 0.into()).collect()));
    }

    #[derive(zerocopy::FromBytes)]
    #[repr(transparent)]
    pub struct AtomicU32(u32);

    impl AtomicU32 {
        fn with_model<T>(&self, act: impl FnOnce(&loom::sync::atomic::AtomicU32) -> T) -> T {
            let word = std::ptr::from_ref(self).addr() / 4;
            PAGE.with_borrow(|page| act(&page[word / HALF_WORDS % 2][word % HALF_WORDS]))
        }

        pub fn load(&self, order: Ordering) -> u32 {
            self.with_model(|word| word.load(order))
        }

        pub fn store(&self, value: u32, order: Ordering) {
            self.with_model(|word| word.store(value, order));
        }
    }
}
