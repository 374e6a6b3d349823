//! Choices, read from bytes. Past the end they are all zero.

pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// At most `len` bytes.
    pub fn bytes(&mut self, len: usize) -> &'a [u8] {
        self.0.split_off(..len.min(self.0.len())).unwrap_or_default()
    }

    pub fn any<T: zerocopy::FromBytes + zerocopy::IntoBytes>(&mut self) -> T {
        let (mut value, bytes) = (T::new_zeroed(), self.bytes(size_of::<T>()));
        value.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
        value
    }

    pub fn below<T: From<u8>>(&mut self, limit: u8) -> T {
        (self.any::<u8>() % limit).into()
    }

    pub fn one_in(&mut self, count: u8) -> bool {
        self.below::<u8>(count) == count - 1
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.any::<u8>()) % choices.len()]
    }

    /// Mostly one of `likely`, so that random bytes get past the first check.
    pub fn mostly<T: Copy + zerocopy::FromBytes + zerocopy::IntoBytes>(
        &mut self,
        likely: &[T],
    ) -> T {
        if self.one_in(8) { self.any() } else { self.pick(likely) }
    }
}
