//! What a figure has to reach.

use std::fmt;

use crate::subject::Subject;

/// What a target is a factor of.
#[derive(Clone, Copy)]
pub enum Base {
    /// The row's own unit.
    Unit,
    /// Another subject's figure in the same row.
    Subject(Subject),
    /// The same subject's figure in another row.
    Row(&'static str),
}

#[derive(Clone, Copy)]
pub struct Target {
    pub factor: f64,
    pub base: Base,
}

impl Target {
    pub fn of(factor: f64, subject: Subject) -> Self {
        Self { factor, base: Base::Subject(subject) }
    }

    pub fn plain(limit: f64) -> Self {
        Self { factor: limit, base: Base::Unit }
    }
}

/// A figure, held against its target.
pub struct Verdict {
    pub target: Target,
    /// As a factor of the target's base.
    pub reached: f64,
    pub is_rate: bool,
}

impl Verdict {
    pub fn is_met(&self) -> bool {
        let Self { target, reached, is_rate } = *self;
        if is_rate { reached >= target.factor } else { reached <= target.factor }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let outcome = if self.is_met() { "met" } else { "MISSED" };
        let sign = if self.is_rate { "≥" } else { "≤" };
        write!(f, "{outcome}: {:.2} for {sign} {}", self.reached, self.target.factor)?;
        match self.target.base {
            Base::Unit => Ok(()),
            Base::Subject(subject) => write!(f, " × {subject}"),
            Base::Row(row) => write!(f, " × {row}"),
        }
    }
}
