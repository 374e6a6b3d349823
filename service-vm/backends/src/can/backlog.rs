//! Frames that wait for the guest's buffers, and a count of those that found no room.

use std::collections::VecDeque;

use super::frame::Frame;

/// Later frames are dropped, as by a real controller.
const CAPACITY: usize = 16384;

#[derive(Default)]
pub struct Backlog {
    frames: VecDeque<Frame>,
    dropped: u64,
    has_reported_overflow: bool,
}

impl Backlog {
    pub fn push(&mut self, frame: Frame) {
        if self.frames.len() < CAPACITY {
            self.frames.push_back(frame);
        } else {
            self.dropped += 1;
        }
    }

    pub fn oldest(&self) -> Option<&Frame> {
        self.frames.front()
    }

    pub fn pop(&mut self) {
        self.frames.pop_front();
    }

    pub fn clear(&mut self) {
        self.frames.clear();
    }

    /// A line for the log, if an overflow has begun or ended. It ends only when the backlog is
    /// empty, or a guest that reads slowly would cause two lines for each frame.
    pub fn take_news(&mut self) -> Option<String> {
        if self.dropped == 0 {
            None
        } else if self.frames.is_empty() {
            self.has_reported_overflow = false;
            let dropped = std::mem::take(&mut self.dropped);
            Some(format!("the overflow has ended; CAN frames dropped: {dropped}"))
        } else {
            let is_new = !std::mem::replace(&mut self.has_reported_overflow, true);
            is_new.then(|| format!("dropping CAN frames, as the guest has {CAPACITY} unread"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn receive(backlog: &mut Backlog, count: usize) -> Option<String> {
        (0..count).for_each(|_| backlog.push(Frame::from_socket(&[0; libc::CAN_MTU]).unwrap()));
        backlog.take_news()
    }

    #[test]
    fn each_overflow_is_reported_as_it_begins_and_with_its_count_as_it_ends() {
        let mut backlog = Backlog::default();
        for _ in 0..2 {
            assert_eq!(receive(&mut backlog, 16384), None);
            let news = receive(&mut backlog, 1).unwrap();
            assert_eq!(news, "dropping CAN frames, as the guest has 16384 unread");
            for _ in 0..100 {
                backlog.pop();
                assert_eq!([backlog.take_news(), receive(&mut backlog, 2)], [None, None]);
            }
            (0..16384).for_each(|_| backlog.pop());
            let news = backlog.take_news().unwrap();
            assert_eq!(news, "the overflow has ended; CAN frames dropped: 101");
            assert_eq!(backlog.take_news(), None);
        }
    }
}
