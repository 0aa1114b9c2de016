//! One worker's part of a machine that several share.

use std::fmt;
use std::str::FromStr;

/// The worker that is number `index` of the `count` on its machine.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Share {
    /// Counted from 0.
    pub index: u32,
    /// How many workers the machine has.
    pub count: u32,
}

impl Share {
    /// The budget for its arrays, unless one is given. Other devices than CPUs state their own.
    pub(crate) fn default_memory(self, platform: &str) -> u64 {
        if platform == "cpu" { crate::flags::memory::default_budget(self.count) } else { u64::MAX }
    }
}

impl FromStr for Share {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = |(index, count): (&str, &str)| {
            Some(Self { index: index.trim().parse().ok()?, count: count.trim().parse().ok()? })
        };
        let share = text.split_once('/').and_then(parse).filter(|share| share.index < share.count);
        share.ok_or_else(|| "expected I/N, where I counts from 0 and is less than N".into())
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}
